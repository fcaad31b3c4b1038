// A device's live tensors, and all that PyTorch is told of them: statistics, history and profiles.
#pragma once

#include <deque>
#include <optional>
#include <set>

#include "history.h"
#include "tags.h"

namespace millpond {

struct Block {
  size_t size = 0, requested = 0;
  cudaStream_t stream = nullptr;
  Context stack;
  Tag tag = 0;
  PoolId pool = kNoPool;
  // The graph group that it was taken in, if any.
  millpond_group group = 0;
  // For other blocks: how many captures may begin before one can have used it.
  int64_t safe_captures = 0;
  bool has_other_streams = false;
};

using Blocks = ska::flat_hash_map<void*, Block>;

class Ledger {
 public:
  // PyTorch counts blocks up to this size under `small_pool`.
  static constexpr size_t kSmall = 1 << 20;

  Ledger(DeviceIndex device, History& history)
      : device_(device),
        history_(history),
        tags_(device),
        is_paged_(stats_of(device).paging != MILLPOND_PAGING_OFF) {
    note_reserved(nullptr);
  }

  Blocks& blocks() { return blocks_; }
  Tags& tags() { return tags_; }
  bool is_paused(Tag tag) const { return paused_tags_.contains(tag); }

  // Finds a paused block too.
  Block* find(const void* pointer) {
    for (Blocks* blocks : {&blocks_, &paused_}) {
      const auto found = blocks->find(const_cast<void*>(pointer));
      if (found != blocks->end()) return &found->second;
    }
    return nullptr;
  }

  // To PyTorch, a paused tensor has been freed, and is allocated again at the resume.
  void note_pause(Tag tag) {
    const bool is_paused = stats_of(tag).is_paused;
    if (is_paused ? !paused_tags_.insert(tag).second : !paused_tags_.erase(tag)) {
      return note_reserved(nullptr);
    }
    std::vector<void*> its;
    for (const auto& [pointer, block] : is_paused ? blocks_ : paused_) {
      if (block.tag == tag) its.push_back(pointer);
    }
    std::ranges::sort(its);
    for (void* pointer : its) {
      auto block = *remove(pointer, nullptr);
      is_paused ? void(paused_.emplace(pointer, std::move(block))) : add(pointer, std::move(block));
    }
    note_reserved(nullptr);
  }

  bool is_paged() const { return is_paged_; }
  caching::DeviceStats& stats() { return stats_; }

  void add(void* pointer, Block block) {
    note_reserved(block.stack);
    note_pending();
    for (const size_t kind : kinds(block.size)) {
      stats_.allocation[kind].increase(1);
      stats_.active[kind].increase(1);
      stats_.allocated_bytes[kind].increase(block.size);
      stats_.active_bytes[kind].increase(block.size);
      stats_.requested_bytes[kind].increase(block.requested);
    }
    note(TraceEntry::ALLOC, pointer, block, block.stack);
    profile(pointer, static_cast<int64_t>(block.size));
    blocks_.emplace(pointer, std::move(block));
  }

  std::optional<Block> remove(void* pointer, const Context& stack) {
    const auto found = blocks_.find(pointer);
    if (found == blocks_.end()) return remove_paused(pointer);
    std::optional<Block> block = std::move(found->second);
    blocks_.erase(found);
    for (const size_t kind : kinds(block->size)) {
      stats_.allocation[kind].decrease(1);
      stats_.allocated_bytes[kind].decrease(block->size);
      stats_.requested_bytes[kind].decrease(block->requested);
    }
    if (block->has_other_streams) {
      pending_.push_back(block->size);
      pending_bytes_ += block->size;
    } else {
      end_activity(block->size);
    }
    note(TraceEntry::FREE_REQUESTED, pointer, *block, stack ? stack : block->stack);
    note(TraceEntry::FREE_COMPLETED, pointer, *block, stack ? stack : block->stack);
    profile(pointer, -static_cast<int64_t>(block->size));
    return block;
  }

  // Catches up with what the pool has taken from the driver and given back.
  void note_reserved(const Context& stack) {
    // Pages that lie side by side make one event, so that they do not crowd out the history.
    millpond_change run{};
    take_changes(device_, [&](millpond_change change) {
      const bool taken = change.bytes > 0;
      const size_t size = std::abs(change.bytes);
      // Small and large blocks share pages, so all of them count as large.
      for (const size_t kind : kinds(kSmall + 1)) {
        taken ? stats_.segment[kind].increase(1) : stats_.segment[kind].decrease(1);
        auto& reserved = stats_.reserved_bytes[kind];
        taken ? reserved.increase(size) : reserved.decrease(size);
      }
      ++(taken ? stats_.num_device_alloc : stats_.num_device_free);
      if (is_paged_ && (run.bytes > 0) == taken &&
          run.address + std::abs(run.bytes) == change.address) {
        run.bytes += change.bytes;
      } else {
        note_segment(std::exchange(run, change), stack);
      }
    });
    note_segment(run, stack);
  }

  // Freed blocks stay active while they wait for other streams. The pool tells how many bytes
  // still do, and those are taken to be the newest.
  void note_pending() {
    if (pending_.empty()) return;
    for (const uint64_t left = tags_.sum(&millpond_stats::pending); pending_bytes_ > left;) {
      end_activity(pending_.front());
      pending_bytes_ -= pending_.front();
      pending_.pop_front();
    }
  }

  // The bytes that a private pool has reserved.
#if SINCE(13)
  void note_private(PoolId pool, int64_t more) {
    for (const size_t kind : kinds(kSmall + 1)) {
      auto& stat = stats_.reserved_bytes_by_private_pools[pool][kind];
      more > 0 ? stat.increase(more) : stat.decrease(std::min(-more, stat.current));
    }
  }

  void set_private(PoolId pool, int64_t bytes) {
    note_private(pool, bytes - stats_.reserved_bytes_by_private_pools[pool][0].current);
  }
#else
  void note_private(PoolId, int64_t) {}
  void set_private(PoolId, int64_t) {}
#endif

 private:
  static std::array<size_t, 2> kinds(size_t size) {
    using c10::CachingAllocator::StatType;
    const auto kind = size <= kSmall ? StatType::SMALL_POOL : StatType::LARGE_POOL;
    return {static_cast<size_t>(StatType::AGGREGATE), static_cast<size_t>(kind)};
  }

  std::optional<Block> remove_paused(void* pointer) {
    const auto found = paused_.find(pointer);
    if (found == paused_.end()) return std::nullopt;
    std::optional<Block> block = std::move(found->second);
    paused_.erase(found);
    return block;
  }

  void note_segment(millpond_change change, const Context& stack) {
    if (change.bytes == 0) return;
    const auto taken = is_paged_ ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_ALLOC;
    const auto given = is_paged_ ? TraceEntry::SEGMENT_UNMAP : TraceEntry::SEGMENT_FREE;
    history_.note(change.bytes > 0 ? taken : given, device_, change.address, std::abs(change.bytes),
                  nullptr, kNoPool, stack);
  }

  void end_activity(size_t size) {
    for (const size_t kind : kinds(size)) {
      stats_.active[kind].decrease(1);
      stats_.active_bytes[kind].decrease(size);
    }
  }

  void note(TraceEntry::Action action, void* pointer, const Block& block, const Context& stack) {
    const auto address = reinterpret_cast<uint64_t>(pointer);
    if (!history_.is_watched()) return;
    history_.note(action, device_, address, block.requested, block.stream, block.pool, stack,
                  tags_.name(block.tag));
  }

  void profile(void* pointer, int64_t size) {
    c10::reportMemoryUsageToProfiler(pointer, size, stats_.allocated_bytes[0].current,
                                     stats_.reserved_bytes[0].current, {c10::kCUDA, device_});
  }

  const DeviceIndex device_;
  History& history_;
  Tags tags_;
  const bool is_paged_;
  Blocks blocks_, paused_;
  std::set<Tag> paused_tags_;
  caching::DeviceStats stats_;
  std::deque<size_t> pending_;
  size_t pending_bytes_ = 0;
};

}  // namespace millpond
