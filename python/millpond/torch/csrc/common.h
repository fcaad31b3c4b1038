// What the allocators for device and pinned memory share.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/flat_hash_map.h>
#include <torch/version.h>

#include <atomic>
#include <limits>
#include <memory>

#include "millpond.h"

#define SINCE(minor) (TORCH_VERSION_MINOR >= (minor))

namespace millpond {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using caching::RecordContext;
using caching::TraceEntry;
using Context = std::shared_ptr<c10::GatheredContext>;
using PoolId = c10::MempoolId_t;

constexpr PoolId kNoPool{0, 0};

// Set once any pool has been opened.
inline std::atomic<bool> has_started{false};

// Set in a child that was forked after CUDA had started. Its tensors' memory is the parent's, and
// a thread that it lacks may hold our locks.
inline bool in_forked_child = false;

// Kernels, and programs that count bytes, are used to PyTorch's rounding.
inline size_t rounded(size_t size) {
  constexpr size_t kUnit = 512;
  return (std::min(size, std::numeric_limits<size_t>::max() - kUnit) + kUnit - 1) / kUnit * kUnit;
}

inline void check(millpond_status status) {
  TORCH_CHECK(status == MILLPOND_OK, "millpond: ", millpond_last_error());
}

// A free runs in a destructor, which cannot throw. It fails only for a block that is not live.
inline void release(void* pointer) { millpond_free(pointer); }

inline millpond_stats stats_of(int device) {
  millpond_stats stats;
  check(millpond_get_stats(device, &stats, sizeof stats));
  return stats;
}

// Hands `note` each change to a pool's reserved bytes since the last call.
template <typename Note>
void take_changes(int device, Note note) {
  millpond_change change;
  while (millpond_next_change(device, &change) == MILLPOND_OK && change.bytes != 0) note(change);
}

// PyTorch never destroys its own streams, so the pool may ask about those at any time. The id of
// anyone else's stream is its handle.
inline cudaStream_t opened(c10::cuda::CUDAStream stream) {
  const cudaStream_t handle = stream.stream();
  if (stream.id() != reinterpret_cast<c10::StreamId>(handle)) {
    // A cache, which has no destructor, as tensors are made while threads end.
    static thread_local cudaStream_t recent[8];
    cudaStream_t& place = recent[(stream.id() >> 5) & 7];
    if (place != handle) check(millpond_open_stream(stream.device_index(), handle));
    place = handle;
  }
  return handle;
}

inline bool is_capturing(cudaStream_t stream) {
  if (!stream) return false;
  cudaStreamCaptureStatus status{};
  C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

// Makes a device current, for calls that a capture elsewhere would otherwise forbid.
struct Relaxed {
  explicit Relaxed(DeviceIndex index) : device(index) {}
  c10::cuda::CUDAGuard device;
  c10::cuda::CUDAStreamCaptureModeGuard mode{cudaStreamCaptureModeRelaxed};
};

inline void synchronize(DeviceIndex device) {
  const Relaxed relaxed(device);
  C10_CUDA_CHECK(cudaDeviceSynchronize());
}

struct Capacity {
  size_t free = 0, total = 0;
};

inline Capacity capacity_of(DeviceIndex device) {
  const Relaxed relaxed(device);
  Capacity capacity;
  C10_CUDA_CHECK(cudaMemGetInfo(&capacity.free, &capacity.total));
  return capacity;
}

// PyTorch's own allocator may hold some memory too. The two peaks need not have come together.
inline void add(c10::CachingAllocator::Stat& to, const c10::CachingAllocator::Stat& more) {
  to.current += more.current;
  to.peak += more.peak;
  to.allocated += more.allocated;
  to.freed += more.freed;
}

}  // namespace millpond
