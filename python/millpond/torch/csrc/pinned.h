// PyTorch's allocator of pinned memory. PyTorch's own stays behind it, for blocks that are made
// during a capture or in a `HostMemPool`.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "history.h"

namespace millpond {

class Pinned final : public at::HostAllocator {
 public:
  static inline Pinned* instance = nullptr;

  explicit Pinned(at::HostAllocator& native) : native_(native) {}

  c10::DataPtr allocate(size_t size) override {
    if (size == 0 || thread_routes_ > 0) return native_.allocate(size);
    // Any context will do, and one that exists costs nothing.
    const auto in_use = c10::cuda::getDeviceIndexWithPrimaryContext();
    const DeviceIndex device = in_use ? *in_use : c10::cuda::current_device();
    const Context stack = history_.stack(RecordContext::STATE);
    std::unique_lock guard(mutex_);
    if (!routes_.empty() && graph_on(c10::cuda::getCurrentCUDAStream()) != kNoPool) {
      guard.unlock();
      return native_.allocate(size);
    }
    has_started = true;
    if (devices_.insert(device).second) note_reserved(device, {});
    void* pointer = nullptr;
    const auto start = Clock::now();
    const auto status = millpond_alloc(MILLPOND_PINNED + device, rounded(size), nullptr, &pointer);
    note_reserved(device, start);
    TORCH_CHECK_WITH(
        OutOfMemoryError, status != MILLPOND_OUT_OF_MEMORY,
        "CUDA out of memory, for pinned host memory.\nmillpond: ", millpond_last_error());
    check(status);
    live_[pointer] = {size, stack, {}};
    stats_.active_requests.increase(1);
    stats_.active_bytes.increase(rounded(size));
    note(TraceEntry::ALLOC, pointer, size, stack);
    return {pointer, pointer, &deleter, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }

  // A tensor over another's storage has another context, so blocks are found by address.
  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    std::unique_lock guard(mutex_);
    auto found = live_.upper_bound(pointer);
    if (found == live_.begin() ||
        (--found, pointer >= static_cast<char*>(found->first) + found->second.size)) {
      guard.unlock();
      return native_.record_event(pointer, context, stream);
    }
    if (const PoolId graph = graph_on(stream); graph != kNoPool) {
      found->second.graphs.insert({graph, stream.device_index()});
    } else {
      const cudaStream_t handle = opened(c10::cuda::CUDAStream(stream));
      check(millpond_record_device_stream(found->first, stream.device_index(), handle));
    }
    return true;
  }

  void empty_cache() override {
    native_.empty_cache();
    const std::lock_guard guard(mutex_);
    if (!routes_.empty()) return;
    std::erase_if(kept_, [&](const auto& kept) {
      const auto& graphs = kept.second.graphs;
      if (std::ranges::any_of(graphs, [&](auto& graph) { return users_.contains(graph.first); })) {
        return false;
      }
      for (const auto& [pool, device] : graphs) synchronize(device);
      release(kept.first);
      return true;
    });
    for (const DeviceIndex device : devices_) {
      const auto start = Clock::now();
      check(millpond_trim(MILLPOND_PINNED + device, nullptr));
      note_reserved(device, start);
    }
  }

  at::HostStats get_stats() override {
    auto all = native_.get_stats();
    const std::lock_guard guard(mutex_);
    for (const auto stat : kStats) add(all.*stat, stats_.*stat);
    for (const auto time : kTimes) {
      auto &sum = all.*time, &ours = stats_.*time;
      sum.min = sum.min && ours.min ? std::min(sum.min, ours.min) : sum.min + ours.min;
      sum.max = std::max(sum.max, ours.max);
      sum.total += ours.total;
      sum.count += ours.count;
    }
    all.num_host_alloc += stats_.host_alloc_time.count;
    all.num_host_free += stats_.host_free_time.count;
    return all;
  }

  void reset_accumulated_stats() override {
    native_.reset_accumulated_stats();
    reset([](auto& stat) { stat.reset_accumulated(); });
  }

  void reset_peak_stats() override {
    native_.reset_peak_stats();
    reset([](auto& stat) { stat.reset_peak(); });
  }

  void begin_allocate_to_pool(PoolId pool, std::function<bool(c10::Stream)> filter) override {
    native_.begin_allocate_to_pool(pool, filter);
    const std::lock_guard guard(mutex_);
    routes_[pool] = std::move(filter);
    ++users_[pool];
  }

  void end_allocate_to_pool(PoolId pool) override {
    native_.end_allocate_to_pool(pool);
    const std::lock_guard guard(mutex_);
    routes_.erase(pool);
  }

  void release_pool(PoolId pool) override {
    if (in_forked_child) return;
    native_.release_pool(pool);
    const std::lock_guard guard(mutex_);
    if (--users_[pool] > 0) return;
    users_.erase(pool);
    routes_.erase(pool);
  }

#if SINCE(14)
  void record_history(bool on, caching::CreateContextFn gather, size_t most, RecordContext when,
                      bool clear) override {
    native_.record_history(on, gather, most, when, clear);
    history_.configure(on, gather, most, when, clear, {});
  }

  bool is_history_enabled() const override { return history_.is_on(); }

  // PyTorch's segments of pinned memory hold one block each.
  std::vector<at::HostSegmentInfo> get_segments() override {
    auto all = native_.get_segments();
    const std::lock_guard guard(mutex_);
    for (const auto& [pointer, block] : live_) {
      auto& segment = all.emplace_back();
      segment.address = reinterpret_cast<size_t>(pointer);
      segment.size = rounded(block.size);
#if SINCE(16)
      segment.requested_size = block.size;
#endif
      segment.allocated = segment.active = true;
      segment.context_when_allocated = block.stack;
    }
    const auto add_idle = [](void* into, const millpond_extent* extent) {
      auto& segment = static_cast<decltype(all)*>(into)->emplace_back();
      segment.address = extent->address;
      segment.size = extent->size;
    };
    for (const DeviceIndex device : devices_) {
      check(millpond_list_freed(MILLPOND_PINNED + device, add_idle, &all));
    }
    return all;
  }

  std::vector<TraceEntry> get_traces() override {
    auto all = native_.get_traces();
    history_.merge_into(all, 0);
    return all;
  }

  void record_external_register(void* pointer, size_t size) override {
    native_.record_external_register(pointer, size);
  }
  void record_external_unregister(void* pointer) override {
    native_.record_external_unregister(pointer);
  }
#endif

#if SINCE(16)
  void create_pool(PoolId pool) override { native_.create_pool(pool); }
  int get_pool_use_count(PoolId pool) override { return native_.get_pool_use_count(pool); }
  bool retain_pool(PoolId pool) override { return native_.retain_pool(pool); }
  bool is_host_mem_pool(PoolId pool) override { return native_.is_host_mem_pool(pool); }
  void begin_allocate_current_thread_to_pool(PoolId pool) override {
    native_.begin_allocate_current_thread_to_pool(pool);
    ++thread_routes_;
  }
  void end_allocate_current_thread_to_pool(PoolId pool) override {
    native_.end_allocate_current_thread_to_pool(pool);
    --thread_routes_;
  }
#endif

 private:
  using Clock = std::chrono::steady_clock;
  using Stats = at::HostStats;
  static constexpr std::array kStats{&Stats::active_requests, &Stats::active_bytes,
                                     &Stats::allocations, &Stats::allocated_bytes};
  static constexpr std::array kTimes{&Stats::host_alloc_time, &Stats::host_free_time};

  struct Entry {
    size_t size;
    Context stack;
    // The pools of the graphs that copy it, and their devices. It must outlast them.
    std::set<std::pair<PoolId, DeviceIndex>> graphs;
  };

  static void deleter(void* pointer) {
    if (!in_forked_child) instance->free(pointer);
  }

  void free(void* pointer) {
    const Context stack = history_.stack(RecordContext::ALL);
    std::unique_lock guard(mutex_);
    auto node = live_.extract(pointer);
    const size_t size = node.mapped().size;
    stats_.active_requests.decrease(1);
    stats_.active_bytes.decrease(rounded(size));
    note(TraceEntry::FREE_REQUESTED, pointer, size, stack);
    note(TraceEntry::FREE_COMPLETED, pointer, size, stack);
    guard.unlock();
    if (node.mapped().graphs.empty()) return release(pointer);
    guard.lock();
    kept_.insert(std::move(node));
  }

  PoolId graph_on(c10::Stream stream) const {
    for (const auto& [pool, filter] : routes_) {
      if (filter(stream)) return pool;
    }
    return kNoPool;
  }

  void note(TraceEntry::Action action, void* pointer, size_t size, const Context& stack) {
    history_.note(action, 0, reinterpret_cast<uint64_t>(pointer), size, nullptr, kNoPool, stack);
  }

  // The time since `start` is put down to the first change.
  void note_reserved(DeviceIndex device, Clock::time_point start) {
    take_changes(MILLPOND_PINNED + device, [&](millpond_change change) {
      const auto time = Clock::now() - std::exchange(start, Clock::now());
      const bool taken = change.bytes > 0;
      const size_t size = std::abs(change.bytes);
      taken ? stats_.allocations.increase(1) : stats_.allocations.decrease(1);
      taken ? stats_.allocated_bytes.increase(size) : stats_.allocated_bytes.decrease(size);
      (taken ? stats_.host_alloc_time : stats_.host_free_time)
          .increase(std::chrono::duration_cast<std::chrono::microseconds>(time).count());
      const auto action = taken ? TraceEntry::SEGMENT_ALLOC : TraceEntry::SEGMENT_FREE;
      note(action, reinterpret_cast<void*>(change.address), size, nullptr);
    });
  }

  template <typename Reset>
  void reset(Reset each) {
    const std::lock_guard guard(mutex_);
    for (const auto stat : kStats) each(stats_.*stat);
    for (const auto time : kTimes) each(stats_.*time);
  }

  // How many `HostMemPool` contexts the thread is in.
  static inline thread_local int thread_routes_ = 0;

  at::HostAllocator& native_;
  History history_{[] { return std::string(); }};
  std::mutex mutex_;
  std::map<void*, Entry> live_, kept_;
  std::set<DeviceIndex> devices_;
  std::map<PoolId, std::function<bool(c10::Stream)>> routes_;
  std::map<PoolId, int> users_;
  Stats stats_;
};

}  // namespace millpond
