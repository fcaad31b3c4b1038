// The events of `torch.cuda.memory._record_memory_history`, and the trackers that watch them.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "common.h"

namespace millpond {

class History {
 public:
  // What `torch.compile` is working on in this thread.
  static std::vector<std::string>& compiling() {
    static thread_local std::vector<std::string> stack;
    return stack;
  }

  explicit History(std::function<std::string()> metadata) : metadata_(std::move(metadata)) {}

  void configure(bool on, caching::CreateContextFn gather, size_t most, RecordContext when,
                 bool clear, const std::vector<std::string>& skipped) {
    std::vector<TraceEntry::Action> actions;
    for (const auto& name : skipped) {
      actions.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    }
    const std::lock_guard guard(mutex_);
    skipped_ = std::move(actions);
    most_ = std::max<size_t>(most, 1);
    gather_ = gather;
    when_ = on ? when : RecordContext::NEVER;
    on_ = on;
    watched_ = on || !trackers_.empty();
    if (!on || clear) entries_.clear();
  }

  void attach(caching::AllocatorTraceTracker tracker) {
    const std::lock_guard guard(mutex_);
    trackers_.push_back(std::move(tracker));
    watched_ = true;
  }

  bool is_on() const { return on_; }
  bool is_watched() const { return watched_; }

  // The caller's stack, if it is wanted. This takes the GIL, so it comes before any lock.
  Context stack(RecordContext least) const {
    if (when_ < least) return nullptr;
    const auto gather = gather_.load();
    return gather ? gather() : nullptr;
  }

  void note(TraceEntry::Action action, DeviceIndex device, uint64_t address, size_t size,
            cudaStream_t stream, PoolId pool, const Context& stack, std::string_view tag = "") {
    if (!watched_) return;
    std::string metadata = metadata_();
    if (metadata.empty() && !tag.empty()) metadata = c10::str("tag=", tag);
    record(action, device, address, size, stream, pool, stack, std::move(metadata));
  }

  void record(TraceEntry::Action action, DeviceIndex device, uint64_t address, size_t size,
              cudaStream_t stream, PoolId pool, const Context& stack, std::string metadata) {
    TraceEntry entry(action, device, address, size, stream, pool, c10::getApproximateTime(),
                     when_ >= RecordContext::ALLOC ? stack : nullptr,
                     compiling().empty() ? "N/A" : compiling().back(), std::move(metadata));
    const std::lock_guard guard(mutex_);
    for (const auto& tracker : trackers_) tracker(entry);
    if (!on_ || std::ranges::count(skipped_, action)) return;
    auto& entries = entries_[device];
    entries.push_back(std::move(entry));
    while (entries.size() > most_) entries.pop_front();
  }

  // Adds a device's events to those of PyTorch's own allocator, in the order of their times.
  void merge_into(std::vector<TraceEntry>& all, DeviceIndex device) {
    const auto nanoseconds = clock_.makeConverter();
    const std::lock_guard guard(mutex_);
    std::vector<TraceEntry> ours(entries_[device].begin(), entries_[device].end()), both;
    for (auto& entry : ours) entry.time_.t_ = nanoseconds(entry.time_.approx_t_) / 1000;
    const auto is_earlier = [](auto& a, auto& b) { return a.time_.t_ < b.time_.t_; };
    std::merge(ours.begin(), ours.end(), all.begin(), all.end(), back_inserter(both), is_earlier);
    all = std::move(both);
  }

 private:
  const std::function<std::string()> metadata_;
  c10::ApproximateClockToUnixTimeConverter clock_;
  std::atomic<bool> on_{false}, watched_{false};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  std::atomic<caching::CreateContextFn> gather_{nullptr};
  std::mutex mutex_;
  size_t most_ = 1;
  std::vector<TraceEntry::Action> skipped_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
  std::map<DeviceIndex, std::deque<TraceEntry>> entries_;
};

}  // namespace millpond
