// PyTorch's private pools, for graphs and `MemPool`, on a device's one cache.
//
// PyTorch reuses a pool's block only on its own stream, and programs rely on that. So a pool gets a
// graph group for each stream and tag that it is captured under, and from then on that stream's
// blocks are the group's, also those of warm-up runs. Its other blocks are ordinary ones with a
// name. Such a block is kept past its free if a capture may have seen it.
//
// PyTorch does not say which streams replay a graph. So what a pool leaves behind goes back only
// after a wait for the whole device, at moments when PyTorch's own allocator would wait too.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "ledger.h"

namespace millpond {

using Filter = std::function<bool(cudaStream_t)>;

class PrivatePools {
 public:
  PrivatePools(DeviceIndex device, Ledger& ledger) : device_(device), ledger_(ledger) {}

  void retain(PoolId id, bool has_own_allocator) {
    Pool& pool = pools_[id];
    pool.id = id;
    pool.is_foreign |= has_own_allocator;
    ++pool.users;
  }

  void release(PoolId id) {
    Pool* pool = find(id);
    if (!pool || --pool->users > 0) return;
    close(*pool);
    std::erase_if(routes_, [&](const Route& route) { return route.pool == pool; });
    for (const auto& [home, group] : pool->groups) released_.push_back(group);
    left_behind_.insert(pool->kept.begin(), pool->kept.end());
    pools_.erase(id);
  }

  // Sends the pool what `filter` accepts. A graph's filter accepts nothing before its capture
  // starts, which is how a capture is told from `use_mem_pool`.
  void begin(PoolId id, Filter filter, cudaStream_t current) {
    refresh();
    retain(id, false);
    Pool& pool = pools_[id];
    try {
      if (current && !pool.is_for_capture() && !is_capturing(current) && !filter(current)) {
        reclaim();
        announce(pool, {current, ledger_.tags().current()});
      }
    } catch (...) {
      release(id);
      throw;
    }
    routes_.push_back({&pool, std::move(filter)});
  }

  void end(PoolId id, cudaStream_t current) {
    Pool* pool = find(id);
    const auto is_its = [&](const Route& route) { return route.pool == pool; };
    // Several threads may each have a route to it.
    const auto is_ours = [&](const Route& route) { return is_its(route) && route.filter(current); };
    auto route = std::find_if(routes_.rbegin(), routes_.rend(), is_ours);
    if (route == routes_.rend()) route = std::find_if(routes_.rbegin(), routes_.rend(), is_its);
    if (route == routes_.rend()) return;
    routes_.erase(std::next(route).base());
    // A conditional node ends its graph's route and begins another, inside one capture.
    refresh();
    if (pool->scope != Scope::kCapturing) close(*pool);
  }

  // Whether allocations need no thought at all.
  bool is_quiet() const { return routes_.empty() && open_.empty(); }

  int64_t captures() const { return captures_; }

  // Whether a graph may exist that has used a block.
  bool may_have_seen(const Block& block) const {
    return std::ranges::any_of(pools_, [&](const auto& entry) {
      return entry.second.owns(block.group) || entry.second.last_capture > block.safe_captures;
    });
  }

  bool has_own_allocator(PoolId id) {
    const Pool* pool = find(id);
    return pool && pool->is_foreign;
  }

  // Gives no status if the block is for a pool with the user's allocator.
  std::optional<millpond_status> take(Block& block, void** pointer) {
    Pool* pool = route(block.stream);
    if (pool && pool->is_foreign) return std::nullopt;
    refresh();
    const bool capturing = is_capturing(block.stream);
    const Home home{block.stream, block.tag};
    const bool warms_up =
        pool && !capturing && !pool->is_for_capture() && pool->groups.contains(home);
    if (warms_up) turn_to(*pool, pool->groups[home], block.tag);
    const bool joins = warms_up || (pool && capturing && pool->is_for_capture());
    // What is not the group's must not lie in its scratch, which replays overwrite.
    Pool* interrupted = leave_scopes(block.stream, joins ? pool : nullptr);
    const millpond_status status =
        joins  ? take_in_group(*pool, block, nullptr, pointer)
        : pool ? take_named(*pool, block, capturing, pointer)
               : millpond_alloc(block.tag, block.size, block.stream, pointer);
    if (interrupted && status == MILLPOND_OK)
      announce(*interrupted, {block.stream, interrupted->tag});
    return status;
  }

  // Takes a block of a checkpoint again, where it was.
  void take_again(void* pointer, Block& block) {
    Pool* pool = find(block.pool);
    TORCH_CHECK(pool, "millpond: the checkpoint's pool has been released");
    if (block.group) {
      turn_to(*pool, block.group, block.tag);
      leave_scopes(block.stream, pool);
      check(take_in_group(*pool, block, pointer, &pointer));
    } else {
      TORCH_CHECK(pool->kept.erase(pointer), "millpond: the checkpoint's memory is gone");
    }
  }

  void give_back(void* pointer, Block block) {
    if (block.pool == kNoPool) return millpond::release(pointer);
    Pool* pool = find(block.pool);
    if (block.group && pool && pool->owns(block.group)) {
      millpond::release(pointer);
      // Only the start of a scope waits for other streams, and so makes it scratch again.
      if (block.has_other_streams && pool->scope == Scope::kRunning) close(*pool);
    } else if (block.group || captures_ > block.safe_captures) {
      (pool && !block.group ? pool->kept : left_behind_).emplace(pointer, std::move(block));
    } else {
      millpond::release(pointer);
      ledger_.note_private(block.pool, -static_cast<int64_t>(block.size));
    }
  }

  // A block that is recorded on a stream would join the group whose scope the stream is in.
  void before_recording(const Block& block, cudaStream_t stream) {
    refresh();
    for (Pool* pool : std::vector(open_)) {
      if (pool->scope == Scope::kRunning && pool->group != block.group && pool->has(stream)) {
        close(*pool);
      }
    }
  }

  // Notes which captures have started, and which have ended, perhaps by failing.
  void refresh() {
    for (Pool* pool : std::vector(open_)) {
      if (!pool->is_for_capture()) continue;
      if (is_capturing(pool->streams.front())) {
        pool->scope = Scope::kCapturing;
      } else if (pool->scope == Scope::kCapturing) {
        close(*pool);
      }
    }
  }

  // Ends the scopes that record nothing, and says whether the device may now be waited for.
  bool settle() {
    refresh();
    for (Pool* pool : std::vector(open_)) {
      if (pool->scope == Scope::kRunning) close(*pool);
    }
    return open_.empty();
  }

  // Returns what released pools have left to the cache, unless a capture is under way.
  void reclaim() {
    if (!settle() || (released_.empty() && left_behind_.empty())) return;
    synchronize(device_);
    ++ledger_.stats().num_sync_all_streams;
    std::map<PoolId, int64_t> still_live;
    for (const auto& [pointer, block] : std::exchange(left_behind_, {})) {
      millpond::release(pointer);
      still_live[block.pool];
    }
    for (const millpond_group group : std::exchange(released_, {})) {
      still_live[owners_.extract(group).mapped()];
      check(millpond_destroy_group(group));
    }
    for (const auto& [pointer, block] : ledger_.blocks()) {
      if (still_live.contains(block.pool)) still_live[block.pool] += block.size;
    }
    for (const auto& [id, bytes] : still_live) {
      if (!find(id)) ledger_.set_private(id, bytes);
    }
  }

  PoolId owner(millpond_group group) const {
    return owners_.contains(group) ? owners_.at(group) : kNoPool;
  }

  // Shows the blocks that PyTorch has freed and the C library takes to be live.
  template <typename Visit>
  void for_each_kept(Visit visit) const {
    for (const auto& [pointer, block] : left_behind_) visit(pointer, block);
    for (const auto& [id, pool] : pools_) {
      for (const auto& [pointer, block] : pool.kept) visit(pointer, block);
    }
  }

 private:
  using Home = std::pair<cudaStream_t, Tag>;

  // What the blocks that join a pool's group are for.
  enum class Scope { kClosed, kRunning, kAnnounced, kCapturing };

  struct Pool {
    PoolId id;
    int users = 0;
    // Its memory comes from the user's allocator, through PyTorch's.
    bool is_foreign = false;
    // By the stream that their captures begin on, and the tag that is current then.
    std::map<Home, millpond_group> groups;
    // The one that its scope is of.
    millpond_group group = 0;
    Tag tag = 0;
    Scope scope = Scope::kClosed;
    // Those in its scope. A capture began on the first.
    std::vector<cudaStream_t> streams;
    Blocks kept;
    // The count of all captures, as of its latest.
    int64_t last_capture = -1;

    bool is_for_capture() const { return scope >= Scope::kAnnounced; }
    bool owns(millpond_group one) const {
      return std::ranges::any_of(groups, [&](const auto& entry) { return entry.second == one; });
    }
    bool has(cudaStream_t stream) const { return std::ranges::count(streams, stream); }
  };

  struct Route {
    Pool* pool;
    Filter filter;
  };

  Pool* find(PoolId id) {
    const auto found = pools_.find(id);
    return found == pools_.end() ? nullptr : &found->second;
  }

  // The newest route wins.
  Pool* route(cudaStream_t stream) {
    const auto accepts = [&](const Route& route) { return route.filter(stream); };
    const auto found = std::find_if(routes_.rbegin(), routes_.rend(), accepts);
    return found == routes_.rend() ? nullptr : found->pool;
  }

  void announce(Pool& pool, Home home) {
    const auto [stream, tag] = home;
    if (!pool.groups.contains(home)) {
      millpond_group group = 0;
      check(millpond_create_group(tag, &group));
      pool.groups[home] = group;
      owners_[group] = pool.id;
    }
    settle();
    turn_to(pool, pool.groups[home], tag);
    check(millpond_begin_capture(pool.group, stream));
    enter(pool, Scope::kAnnounced, stream);
    pool.last_capture = ++captures_;
  }

  void turn_to(Pool& pool, millpond_group group, Tag tag) {
    if (pool.group != group) close(pool);
    pool.group = group;
    pool.tag = tag;
  }

  void enter(Pool& pool, Scope scope, cudaStream_t stream) {
    if (pool.scope == Scope::kClosed) {
      pool.scope = scope;
      open_.push_back(&pool);
    }
    if (!pool.has(stream)) pool.streams.push_back(stream);
  }

  void close(Pool& pool) {
    if (std::exchange(pool.scope, Scope::kClosed) == Scope::kClosed) return;
    millpond_end_capture(pool.group);
    pool.streams.clear();
    std::erase(open_, &pool);
    ledger_.note_reserved(nullptr);
  }

  // Closes the other scopes that `stream` is in and that record nothing yet. Returns the pool whose
  // capture is about to start on it, if any.
  Pool* leave_scopes(cudaStream_t stream, const Pool* but) {
    Pool* announced = nullptr;
    for (Pool* pool : std::vector(open_)) {
      if (pool == but || pool->scope == Scope::kCapturing || !pool->has(stream)) continue;
      if (pool->scope == Scope::kAnnounced) announced = pool;
      close(*pool);
    }
    return announced;
  }

  millpond_status take_in_group(Pool& pool, Block& block, void* at, void** pointer) {
    const int64_t held = stats_of(pool.tag).held;
    const auto status = millpond_group_alloc(pool.group, block.size, block.stream, at, pointer);
    // Even a call that fails may have opened the scope.
    enter(pool, Scope::kRunning, block.stream);
    if (status == MILLPOND_OK) {
      block.pool = pool.id;
      block.group = pool.group;
      block.tag = pool.tag;
      ledger_.note_private(pool.id, block.size + stats_of(pool.tag).held - held);
    }
    return status;
  }

  millpond_status take_named(Pool& pool, Block& block, bool capturing, void** pointer) {
    block.pool = pool.id;
    block.safe_captures = capturing || !open_.empty() ? -1 : captures_;
    // Kept blocks cannot be split, so a small tensor must not tie up a large one.
    const auto fits = [&](const auto& kept) {
      const Block& old = kept.second;
      return old.size >= block.size && old.size / 2 <= block.size && old.stream == block.stream &&
             old.tag == block.tag && !ledger_.is_paused(old.tag) && !old.has_other_streams;
    };
    if (const auto kept = std::ranges::find_if(pool.kept, fits); kept != pool.kept.end()) {
      *pointer = kept->first;
      block.size = kept->second.size;
      pool.kept.erase(kept);
      block.safe_captures = -1;
      return MILLPOND_OK;
    }
    const auto status =
        millpond_alloc(block.tag, block.size, capturing ? aside() : block.stream, pointer);
    if (status == MILLPOND_OK) ledger_.note_private(pool.id, block.size);
    return status;
  }

  // A stream with no work. Its blocks lie in no graph's scratch, and any stream may use them.
  cudaStream_t aside() {
    if (!aside_) {
      const Relaxed relaxed(device_);
      C10_CUDA_CHECK(cudaStreamCreateWithFlags(&aside_, cudaStreamNonBlocking));
      check(millpond_open_stream(device_, aside_));
    }
    return aside_;
  }

  const DeviceIndex device_;
  Ledger& ledger_;
  std::map<PoolId, Pool> pools_;
  std::vector<Route> routes_;
  // The pools whose scope is not closed.
  std::vector<Pool*> open_;
  std::map<millpond_group, PoolId> owners_;
  std::vector<millpond_group> released_;
  Blocks left_behind_;
  // How many have ever been announced.
  int64_t captures_ = 0;
  cudaStream_t aside_ = nullptr;
};

}  // namespace millpond
