// One GPU's allocator. Each call holds its lock throughout, as PyTorch's own allocator does, so
// that statistics and history see the pool's changes in order.
#pragma once

#include <mutex>
#include <string>
#include <unordered_set>

#include "segments.h"
#include "workspaces.h"

namespace millpond {

// The live blocks of a private pool, at one moment.
struct Checkpoint final : caching::AllocatorState {
  PoolId pool;
  Blocks blocks;
};

class Device {
 public:
  enum class Outcome { kServed, kOutOfMemory, kForOwnAllocator };

  Device(DeviceIndex index, History& history)
      : index_(index),
        history_(history),
        ledger_(index, history),
        pools_(index, ledger_),
        own_limit_(stats_of(index).limit) {}

  DeviceIndex index() const { return index_; }

  Outcome allocate(size_t size, cudaStream_t stream, const Context& stack, void** pointer) {
    Block block{.size = rounded(size), .requested = size, .stream = stream, .stack = stack};
    const std::lock_guard guard(mutex_);
    block.tag = ledger_.tags().current();
    block.safe_captures = pools_.captures();
    const auto status = pools_.is_quiet() ? millpond_alloc(block.tag, block.size, stream, pointer)
                                          : pools_.take(block, pointer);
    if (!status) return Outcome::kForOwnAllocator;
    if (status == MILLPOND_OUT_OF_MEMORY) {
      ledger_.note_reserved(stack);
      return Outcome::kOutOfMemory;
    }
    TORCH_CHECK(status != MILLPOND_PAUSED, "millpond: the tag '", ledger_.tags().name(block.tag),
                "' is paused; resume it before making a tensor in it");
    check(*status);
    ledger_.add(*pointer, std::move(block));
    return Outcome::kServed;
  }

  // Returns whether the block was this device's.
  bool free(void* pointer, const Context& stack) {
    const std::lock_guard guard(mutex_);
    return free_locked(pointer, stack);
  }

  bool record_stream(void* pointer, DeviceIndex device, cudaStream_t stream) {
    const std::lock_guard guard(mutex_);
    Block* found = ledger_.find(pointer);
    if (!found) return false;
    Block& block = *found;
    if (device == index_ && stream == block.stream) return true;
    if (device == index_ && !pools_.is_quiet()) pools_.before_recording(block, stream);
    check(millpond_record_device_stream(pointer, device, stream));
    block.has_other_streams = true;
    return true;
  }

  bool share(void* pointer, char* handle) {
    const std::lock_guard guard(mutex_);
    Block* block = ledger_.find(pointer);
    if (!block) return false;
    const cudaStream_t stream = opened(c10::cuda::getCurrentCUDAStream(index_));
    if (!pools_.is_quiet()) pools_.before_recording(*block, stream);
    check(millpond_export(pointer, stream, true, handle));
    // So only the C library hands it out again.
    block->has_other_streams = true;
    return true;
  }

  std::optional<Block> find(const void* pointer) {
    const std::lock_guard guard(mutex_);
    const Block* found = ledger_.find(pointer);
    return found ? std::optional(*found) : std::nullopt;
  }

  std::optional<Tag> find_tag(const char* name) {
    const std::lock_guard guard(mutex_);
    return ledger_.tags().find(name);
  }

  uint64_t cached() {
    const std::lock_guard guard(mutex_);
    return ledger_.tags().sum(&millpond_stats::cached);
  }

  millpond_status pause(Tag tag, bool keep) {
    drop_workspaces(tag);
    const std::lock_guard guard(mutex_);
    pools_.reclaim();
    const auto status = millpond_pause(tag, keep);
    ++ledger_.stats().num_sync_all_streams;
    ledger_.note_pause(tag);
    return status;
  }

  millpond_status resume(Tag tag) {
    const std::lock_guard guard(mutex_);
    // A pool gives up idle memory only outside a scope.
    pools_.reclaim();
    const auto status = millpond_resume(tag);
    ledger_.note_pause(tag);
    return status;
  }

  void empty_cache(const Context& stack) {
    const std::lock_guard guard(mutex_);
    pools_.reclaim();
    const Tags& tags = ledger_.tags();
    if (tags.sum(&millpond_stats::cached) + tags.sum(&millpond_stats::pending) > 0 &&
        pools_.settle()) {
      // cudaFree waits for the device, and programs have come to rely on that.
      synchronize(index_);
      ++ledger_.stats().num_sync_all_streams;
      for (const Tag tag : tags.all()) check(millpond_trim(tag, nullptr));
    }
    ledger_.note_reserved(stack);
  }

  // Returns whether memory may be released, which it may not during a capture.
  bool note_retry() {
    const std::lock_guard guard(mutex_);
    ++ledger_.stats().num_alloc_retries;
    return pools_.settle();
  }

  void note_out_of_memory(size_t size, size_t free, cudaStream_t stream, const Context& stack) {
    const std::lock_guard guard(mutex_);
    auto& stats = ledger_.stats();
    ++stats.num_ooms;
    history_.note(TraceEntry::OOM, index_, free, size, stream, kNoPool, stack);
    c10::reportOutOfMemoryToProfiler(size, stats.allocated_bytes[0].current,
                                     stats.reserved_bytes[0].current, {c10::kCUDA, index_});
  }

  void set_fraction(double fraction) {
    const uint64_t limit =
        fraction < 1 ? uint64_t(fraction * capacity_of(index_).total) : UINT64_MAX;
    const std::lock_guard guard(mutex_);
    check(millpond_set_limit(index_, std::min(limit, own_limit_)));
    ledger_.note_reserved(nullptr);
  }

  void end_step() {
    const std::lock_guard guard(mutex_);
    // A step is only a hint, and the pool is open, so nothing can fail.
    for (const Tag tag : ledger_.tags().all()) millpond_end_step(tag);
    ledger_.note_reserved(nullptr);
  }

  template <typename Use>
  auto with_stats(Use use) {
    const std::lock_guard guard(mutex_);
    ledger_.note_reserved(nullptr);
    ledger_.note_pending();
    return use(ledger_.stats());
  }

  template <typename Use>
  auto with_pools(Use use) {
    const std::lock_guard guard(mutex_);
    return use(pools_);
  }

  std::vector<caching::SegmentInfo> segments() {
    const std::lock_guard guard(mutex_);
    return segments_of(index_, ledger_, pools_);
  }

  bool has_live(PoolId pool, const std::unordered_set<void*>& expected) {
    const std::lock_guard guard(mutex_);
    const auto live = live_in(pool);
    const auto is_expected = [&](void* pointer) { return expected.contains(pointer); };
    return live.size() == expected.size() && std::ranges::all_of(live, is_expected);
  }

  std::shared_ptr<Checkpoint> checkpoint(PoolId pool) {
    const std::lock_guard guard(mutex_);
    auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->pool = pool;
    for (void* pointer : live_in(pool)) {
      Block& block = ledger_.blocks().at(pointer);
      block.safe_captures = -1;
      checkpoint->blocks.emplace(pointer, block);
    }
    return checkpoint;
  }

  // Makes the checkpoint's blocks the pool's live ones, and returns those that were.
  std::vector<void*> restore(const Checkpoint& checkpoint, const Context& stack) {
    const std::lock_guard guard(mutex_);
    const auto live = live_in(checkpoint.pool);
    for (void* pointer : live) {
      const auto same = checkpoint.blocks.find(pointer);
      if (same == checkpoint.blocks.end() ||
          same->second.size != ledger_.blocks().at(pointer).size) {
        free_locked(pointer, stack);
      }
    }
    // What was freed is scratch only once its scope has been opened afresh.
    TORCH_CHECK(pools_.settle(), "millpond: a checkpoint cannot be restored during a capture");
    for (auto [pointer, block] : checkpoint.blocks) {
      if (ledger_.blocks().count(pointer)) continue;
      pools_.take_again(pointer, block);
      ledger_.add(pointer, std::move(block));
    }
    pools_.settle();
    return live;
  }

 private:
  // Other work must not go on using a workspace in a paused tag. A graph that has used one still
  // needs it after the resume. PyTorch's lock comes before ours, and a free takes ours.
  void drop_workspaces(Tag tag) {
    const auto is_its = [&](void* pointer) {
      const auto block = find(pointer);
      return block && block->tag == tag;
    };
    auto taken = take_workspaces(is_its);
    const std::lock_guard guard(mutex_);
    std::ranges::move(std::exchange(workspaces_, {}), std::back_inserter(taken));
    for (auto& data : taken) {
      if (pools_.may_have_seen(*ledger_.find(data.get()))) workspaces_.push_back(std::move(data));
    }
  }

  bool free_locked(void* pointer, const Context& stack) {
    auto block = ledger_.remove(pointer, stack);
    if (!block) return false;
    pools_.give_back(pointer, std::move(*block));
    return true;
  }

  std::vector<void*> live_in(PoolId pool) {
    std::vector<void*> live;
    for (const auto& [pointer, block] : ledger_.blocks()) {
      if (block.pool == pool) live.push_back(pointer);
    }
    return live;
  }

  const DeviceIndex index_;
  History& history_;
  std::mutex mutex_;
  Ledger ledger_;
  PrivatePools pools_;
  std::vector<c10::DataPtr> workspaces_;
  // From MILLPOND_CONF. A memory fraction can only lower it.
  const uint64_t own_limit_;
};

}  // namespace millpond
