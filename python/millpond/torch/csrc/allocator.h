// PyTorch's `CUDAAllocator`. PyTorch's own stays behind it, for a `MemPool` with the user's
// allocator and for uncached memory, and is told of every pool and capture.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <csignal>

#include "device.h"

namespace millpond {

// Writes a report, and a sentence that says where. It may ask for a signal that it has swallowed.
using Reporter = void (*)(char* sentence, size_t room, int* signal);

class Allocator final : public caching::CUDAAllocator {
 public:
  // It is never destroyed, since tensors are still freed while the process exits.
  static inline Allocator* instance = nullptr;

  Allocator(caching::CUDAAllocator& native, Reporter reporter, bool caches)
      : native_(native),
        reporter_(reporter),
        caches_(caches),
        history_([&native] { return native.getUserMetadata(); }) {}

  void end_step() {
    for_each_device([](Device& device) { device.end_step(); });
  }

  // Calls `use` with each device that has this tag, and its number there.
  template <typename Use>
  void for_each_tag(const char* name, Use use) {
    for_each_device([&](Device& device) {
      if (const auto tag = device.find_tag(name)) use(device, *tag);
    });
  }

  // Returns false for memory that is not ours. It is ordered after the current stream.
  bool share(void* pointer, char* handle) {
    return any_device([&](Device& device) { return device.share(pointer, handle); });
  }

  std::string name() override { return is_starting_ ? native_.name() : "millpond"; }
  void init(int count) override {
    // PyTorch reads its settings now, and asserts that a `backend:` in them is the allocator's
    // name.
    is_starting_ = true;
    const auto restore = c10::make_scope_exit([] { is_starting_ = false; });
    caching::CUDAAllocatorConfig::per_process_memory_fraction();
    native_.init(count);
  }
  bool initialized() override { return native_.initialized(); }
  bool isEnabled() const override { return caches_; }
  void enable(bool on) override {
    native_.enable(on);
    caches_ = on;
  }

  // Blocks.

  c10::DataPtr allocate(size_t size) override {
    if (!caches_) return native_.allocate(size);
    const DeviceIndex index = c10::cuda::current_device();
    void* pointer =
        size ? take(index, size, opened(c10::cuda::getCurrentCUDAStream(index))) : nullptr;
    return {pointer, pointer, &deleter, {c10::kCUDA, index}};
  }

  void* raw_alloc(size_t size) override {
    return size ? raw_alloc_with_stream(size, opened(c10::cuda::getCurrentCUDAStream())) : nullptr;
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    if (!caches_) return native_.raw_alloc_with_stream(size, stream);
    return size ? take(c10::cuda::current_device(), size, stream) : nullptr;
  }

  void raw_delete(void* pointer) override {
    if (!pointer || in_forked_child) return;
    const Context stack = history_.stack(RecordContext::ALL);
    if (!any_device([&](Device& device) { return device.free(pointer, stack); })) {
      native_.raw_delete(pointer);
    } else if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
    }
  }

  c10::DeleterFnPtr raw_deleter() const override { return &deleter; }

  void copy_data(void* to, const void* from, size_t size) const override {
    native_.copy_data(to, from, size);
  }

  using caching::CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    void* pointer = data.get();
    if (!pointer || data.get_deleter() != &deleter) return;
    const auto record = [&](Device& device) {
      return device.record_stream(pointer, stream.device_index(), opened(stream));
    };
    if (any_device(record)) return;
    // It takes only what has its own deleter, and a null context is not deleted.
    native_.recordStream({pointer, nullptr, native_.raw_deleter(), data.device()}, stream);
  }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    const auto block = find(pointer);
    if (!block) return native_.getBaseAllocation(pointer, size);
    if (size) *size = block->size;
    return pointer;
  }

  // The cache, and its bounds.

  void emptyCache(PoolId pool) override {
    const Context stack = history_.stack(RecordContext::ALL);
    native_.emptyCache(pool);
    for_each_device([&](Device& device) {
      if (pool == kNoPool) return device.empty_cache(stack);
      device.with_pools([](PrivatePools& pools) { pools.reclaim(); });
    });
  }

  // Idle pages can be stitched, so any of them may serve the one request.
  void cacheInfo(DeviceIndex index, size_t* largest) override {
    const uint64_t cached = open(index).cached();
    const auto stats = stats_of(index);
    const uint64_t room = stats.limit - std::min(stats.limit, stats.device_reserved);
    const uint64_t free = std::min<uint64_t>(capacity_of(index).free, room);
    *largest = std::max<size_t>(*largest, free + cached);
  }

  double getMemoryFraction(DeviceIndex index) override { return native_.getMemoryFraction(index); }
  void setMemoryFraction(double fraction, DeviceIndex index) override {
    native_.setMemoryFraction(fraction, index);
    open(index).set_fraction(fraction);
  }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex index) override {
    return native_.getExpandableSegmentSizes(index);
  }

  // Statistics.

  caching::DeviceStats getDeviceStats(DeviceIndex index) override {
    auto all = native_.getDeviceStats(index);
    with_stats(index, [&](caching::DeviceStats& ours) {
      const auto add_each = [](auto& to, const auto& more) {
        for (size_t kind = 0; kind < to.size(); ++kind) add(to[kind], more[kind]);
      };
      for (const auto array : kArrays) add_each(all.*array, ours.*array);
      for (const auto count : kCounts) all.*count += ours.*count;
#if SINCE(13)
      for (const auto& [pool, array] : ours.reserved_bytes_by_private_pools) {
        add_each(all.reserved_bytes_by_private_pools[pool], array);
      }
#endif
    });
    return all;
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    native_.resetAccumulatedStats(index);
    with_stats(index, [](caching::DeviceStats& stats) {
      for_each_stat(stats, [](auto& stat) { stat.reset_accumulated(); });
      for (const auto count : kCounts) stats.*count = 0;
    });
  }

  // The pool's own peaks stay, since it grows by them.
  void resetPeakStats(DeviceIndex index) override {
    native_.resetPeakStats(index);
    with_stats(index,
               [](auto& stats) { for_each_stat(stats, [](auto& stat) { stat.reset_peak(); }); });
  }

  // History.

  caching::SnapshotInfo snapshot(PoolId pool, bool with_traces) override {
    auto all = native_.snapshot(pool, with_traces);
    for_each_device([&](Device& device) {
      for (auto& segment : device.segments()) {
        if (pool == kNoPool || segment.owner_private_pool_id == pool) {
          all.segments.push_back(std::move(segment));
        }
      }
    });
    for (size_t index = 0; with_traces && index < all.device_traces.size(); ++index) {
      history_.merge_into(all.device_traces[index], static_cast<DeviceIndex>(index));
    }
    return all;
  }

  void recordHistory(bool on, caching::CreateContextFn gather, size_t most, RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) override {
    native_.recordHistory(on, gather, most, when, clear, skipped);
    history_.configure(on, gather, most, when, clear, skipped);
  }

  bool isHistoryEnabled() override { return history_.is_on(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& all) override {
    native_.recordAnnotation(all);
  }
  void pushCompileContext(std::string& context) override {
    native_.pushCompileContext(context);
    History::compiling().push_back(context);
  }
  void popCompileContext() override {
    native_.popCompileContext();
    if (!History::compiling().empty()) History::compiling().pop_back();
  }
  void setUserMetadata(const std::string& metadata) override { native_.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native_.attachAllocatorTraceTracker(tracker);
    history_.attach(std::move(tracker));
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    native_.attachOutOfMemoryObserver(observer);
    const std::lock_guard guard(mutex_);
    observers_.push_back(std::move(observer));
  }

#if SINCE(12)
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    native_.attachOomRejectionObserver(std::move(observer));
  }

  Context getContextForPointer(const void* pointer) override {
    const auto block = find(pointer);
    return block ? block->stack : native_.getContextForPointer(pointer);
  }
#endif

#if SINCE(14)
  bool supportsUserMetadata() override { return true; }

  void annotateMemory(const void* pointer, const std::string& text) override {
    const Context stack = history_.stack(RecordContext::ALL);
    DeviceIndex index = 0;
    const auto block = find(pointer, &index);
    if (!block) return native_.annotateMemory(pointer, text);
    history_.record(TraceEntry::ANNOTATE, index, reinterpret_cast<uint64_t>(pointer),
                    block->requested, block->stream, block->pool, stack, text);
  }
#endif

  // Graphs, and `MemPool`.

  void createOrIncrefPool(DeviceIndex index, PoolId pool,
                          std::shared_ptr<CUDAAllocator> allocator) override {
    native_.createOrIncrefPool(index, pool, allocator);
    open(index).with_pools([&](PrivatePools& pools) { pools.retain(pool, allocator != nullptr); });
  }

  void beginAllocateToPool(DeviceIndex index, PoolId pool, Filter filter) override {
    native_.beginAllocateToPool(index, pool, filter);
    try {
      const cudaStream_t current = opened(c10::cuda::getCurrentCUDAStream(index));
      open(index).with_pools([&](PrivatePools& pools) { pools.begin(pool, filter, current); });
    } catch (...) {
      native_.endAllocateToPool(index, pool);
      native_.releasePool(index, pool);
      throw;
    }
  }

  void endAllocateToPool(DeviceIndex index, PoolId pool) override {
    native_.endAllocateToPool(index, pool);
    const cudaStream_t current = c10::cuda::getCurrentCUDAStream(index);
    open(index).with_pools([&](PrivatePools& pools) { pools.end(pool, current); });
  }

  void releasePool(DeviceIndex index, PoolId pool) override {
    if (in_forked_child) return;
    native_.releasePool(index, pool);
    open(index).with_pools([&](PrivatePools& pools) { pools.release(pool); });
  }

  int getPoolUseCount(DeviceIndex index, PoolId pool) override {
    return native_.getPoolUseCount(index, pool);
  }

  // Our own pools split at will, and keep nothing idle but a graph's scratch.
  void setNoSplit(DeviceIndex index, PoolId pool) override { native_.setNoSplit(index, pool); }
  void setUseOnOOM(DeviceIndex index, PoolId pool, bool on) override {
    native_.setUseOnOOM(index, pool, on);
    if (is_foreign(index, pool)) lenders_ += on ? 1 : -1;
  }

#if SINCE(13)
  void markCaptureBegin(DeviceIndex index) override {
    native_.markCaptureBegin(index);
    open(index).with_pools([](PrivatePools& pools) { pools.refresh(); });
  }
  void markCaptureEnd(DeviceIndex index) override { native_.markCaptureEnd(index); }
#endif
#if SINCE(16)
  bool isCaptureContext(DeviceIndex index) override { return native_.isCaptureContext(index); }
#endif

  bool checkPoolLiveAllocations(DeviceIndex index, PoolId pool,
                                const std::unordered_set<void*>& expected) override {
    return is_foreign(index, pool) ? native_.checkPoolLiveAllocations(index, pool, expected)
                                   : open(index).has_live(pool, expected);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex index,
                                                              PoolId pool) override {
    if (is_foreign(index, pool)) return native_.getCheckpointState(index, pool);
    return open(index).checkpoint(pool);
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex index, std::shared_ptr<caching::AllocatorState> state) override {
    const auto* ours = dynamic_cast<const Checkpoint*>(state.get());
    if (!ours) {
      auto delta = native_.setCheckpointPoolState(index, std::move(state));
      for (auto& data : delta.dataptrs_allocd) {
        std::ignore = data.compare_exchange_deleter(native_.raw_deleter(), &deleter);
      }
      return delta;
    }
    caching::CheckpointDelta delta;
    delta.ptrs_freed = open(index).restore(*ours, history_.stack(RecordContext::ALL));
    for (const auto& [pointer, block] : ours->blocks) {
      delta.dataptrs_allocd.emplace_back(pointer, pointer, &deleter,
                                         c10::Device(c10::kCUDA, index));
    }
    return delta;
  }

  // Other devices, and other processes.

  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    native_.enablePeerAccess(user, owner);
    check(millpond_enable_peer_access(owner, user));
    open(user);
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool has_peer_access) override {
    return has_peer_access || to_device == from_device
               ? cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream)
               : cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  // PyTorch's count of receivers never falls if one dies, so ours are shared from Python instead.
  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    TORCH_CHECK_NOT_IMPLEMENTED(!find(pointer),
                                "millpond shares GPU memory through torch.multiprocessing and"
                                " UntypedStorage._share_cuda_, and has no IPC handle for it");
    return native_.shareIpcHandle(pointer);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native_.getIpcDevPtr(std::move(handle));
  }

 private:
  using Stats = caching::DeviceStats;
  static constexpr std::array kArrays{
      &Stats::allocation,     &Stats::segment,      &Stats::active,         &Stats::allocated_bytes,
      &Stats::reserved_bytes, &Stats::active_bytes, &Stats::requested_bytes};
  static constexpr std::array kCounts{&Stats::num_alloc_retries, &Stats::num_ooms,
                                      &Stats::num_sync_all_streams, &Stats::num_device_alloc,
                                      &Stats::num_device_free};

  // One for every block, since graph trees compare a tensor's deleter with `raw_deleter()`.
  static void deleter(void* pointer) { instance->raw_delete(pointer); }

  void* take(DeviceIndex index, size_t size, cudaStream_t stream) {
    Device& device = open(index);
    const Context stack = history_.stack(RecordContext::STATE);
    void* pointer = nullptr;
    auto outcome = device.allocate(size, stream, stack, &pointer);
    if (outcome == Device::Outcome::kOutOfMemory) {
      // Programs that catch the error look at the device's free memory, and expect the cache in it.
      device.empty_cache(stack);
      if (device.note_retry()) native_.emptyCache();
      outcome = device.allocate(size, stream, stack, &pointer);
    }
    if (outcome == Device::Outcome::kOutOfMemory) {
      // Only PyTorch's allocator can borrow from a `MemPool` with `use_on_oom`.
      if (lenders_ == 0 || stats_of(index).limit != UINT64_MAX) fail(index, size, stream, stack);
    }
    if (outcome != Device::Outcome::kServed) return native_.raw_alloc_with_stream(size, stream);
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
    }
    return pointer;
  }

  [[noreturn]] void fail(DeviceIndex index, size_t size, cudaStream_t stream,
                         const Context& stack) {
    using c10::CachingAllocator::format_size;
    const std::string why = millpond_last_error();
    const auto [free, total] = capacity_of(index);
    open(index).note_out_of_memory(size, free, stream, stack);
    std::unique_lock guard(mutex_);
    const auto observers = observers_;
    guard.unlock();
    for (const auto& observer : observers) {
      observer(index, rounded(size), std::min<size_t>(total, stats_of(index).limit), free);
    }
    char report[4096] =
        "For a report on what is live, call torch.cuda.memory._record_memory_history() at the "
        "start.";
    int signal = 0;
    if (history_.is_on()) reporter_(report, sizeof report, &signal);
    if (signal) std::raise(signal);
    // Libraries know this error by its first words, and some read the size after them.
    C10_THROW_ERROR(
        OutOfMemoryError,
        c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ", int(index),
                 " has a total capacity of ", format_size(total), " of which ", format_size(free),
                 " is free.\nmillpond: ", why, "\n", report));
  }

  Device& open(DeviceIndex index) {
    if (Device* device = devices_.at(index)) return *device;
    const std::lock_guard guard(mutex_);
    if (!devices_[index]) {
      has_started = true;
      auto device = std::make_unique<Device>(index, history_);
      device->set_fraction(caching::CUDAAllocatorConfig::per_process_memory_fraction());
      devices_[index] = device.release();
      count_ = std::max<DeviceIndex>(count_, index + 1);
    }
    return *devices_[index];
  }

  // Tries the devices in use until one answers true. It opens none, which would make a context.
  template <typename Ask>
  bool any_device(Ask ask) {
    for (DeviceIndex index = 0; index < count_; ++index) {
      if (Device* device = devices_[index]; device && ask(*device)) return true;
    }
    return false;
  }

  template <typename Use>
  void for_each_device(Use use) {
    any_device([&](Device& device) { return use(device), false; });
  }

  template <typename Use>
  void with_stats(DeviceIndex index, Use use) {
    if (Device* device = devices_.at(index)) device->with_stats(use);
  }

  template <typename Use>
  static void for_each_stat(Stats& stats, Use use) {
    for (const auto array : kArrays) std::ranges::for_each(stats.*array, use);
#if SINCE(13)
    for (auto& [pool, array] : stats.reserved_bytes_by_private_pools)
      std::ranges::for_each(array, use);
#endif
  }

  std::optional<Block> find(const void* pointer, DeviceIndex* index = nullptr) {
    std::optional<Block> block;
    any_device([&](Device& device) {
      if (index) *index = device.index();
      return (block = device.find(pointer)).has_value();
    });
    return block;
  }

  bool is_foreign(DeviceIndex index, PoolId pool) {
    return open(index).with_pools(
        [&](PrivatePools& pools) { return pools.has_own_allocator(pool); });
  }

  static inline thread_local bool is_starting_ = false;

  caching::CUDAAllocator& native_;
  const Reporter reporter_;
  std::atomic<bool> caches_;
  History history_;
  std::array<std::atomic<Device*>, C10_COMPILE_TIME_MAX_GPUS> devices_{};
  std::atomic<DeviceIndex> count_{0};
  std::atomic<int> lenders_{0};
  std::mutex mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace millpond
