// PyTorch's allocator of CPU tensors. It needs no CUDA. Small tensors stay with PyTorch's own.
#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <cstring>
#include <mutex>

#include "millpond.h"

namespace {

// From this size on, malloc may give the pages back at each free, and fault them in again.
constexpr size_t kLarge = 128 << 10;

// These are never destroyed, since tensors are still freed while the process exits.
c10::Allocator* native = nullptr;
std::mutex& mutex = *new std::mutex;
// oneDNN frees by address alone, also what it took before the switch.
auto& ours = *new ska::flat_hash_set<void*>;

void release(void* pointer) {
  std::unique_lock guard(mutex);
  const bool is_ours = ours.erase(pointer);
  guard.unlock();
  if (!is_ours) return native->raw_deallocate(pointer);
  c10::profiledCPUMemoryReporter().Delete(pointer);
  millpond_host_free(pointer);
}

struct Cpu final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size < kLarge) return native->allocate(size);
    void* pointer = nullptr;
    // PyTorch's own may find room where the pool's bounds do not, and has the error that libraries
    // know.
    if (millpond_host_alloc(size, &pointer) != MILLPOND_OK) return native->allocate(size);
    c10::profiledCPUMemoryReporter().New(pointer, size);
    const std::lock_guard guard(mutex);
    ours.insert(pointer);
    return {pointer, pointer, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
};

}  // namespace

extern "C" [[gnu::visibility("default")]] void millpond_torch_install_cpu() {
  native = c10::GetCPUAllocator();
  const auto unlock = [] { mutex.unlock(); };
  pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  c10::SetCPUAllocator(new Cpu, UINT8_MAX);
}
