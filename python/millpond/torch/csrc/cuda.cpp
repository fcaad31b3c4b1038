// What Python calls to put millpond in the place of PyTorch's allocators of GPU and pinned memory.
#include <pthread.h>

#include "allocator.h"
#include "pinned.h"

#pragma GCC visibility push(default)

using namespace millpond;

// Returns false if CUDA has started, and so may have tensors.
extern "C" bool millpond_torch_install(Reporter reporter, bool caches) {
  auto* native = caching::allocator.load();
  if (native->initialized()) return false;
  Allocator::instance = new Allocator(*native, reporter, caches);
  caching::allocator.store(Allocator::instance);
  // At a lower priority, `torch.accelerator` would keep the old one.
  c10::SetAllocator(c10::kCUDA, Allocator::instance, UINT8_MAX);
  Pinned::instance = new Pinned(*at::getHostAllocator(c10::kCUDA));
  at::setHostAllocator(c10::kCUDA, Pinned::instance, UINT8_MAX);
  pthread_atfork(nullptr, nullptr, [] { in_forked_child = has_started; });
  return true;
}

extern "C" bool millpond_torch_is_installed() {
  return caching::allocator.load() == Allocator::instance;
}

extern "C" void millpond_torch_end_step() {
  if (!in_forked_child) Allocator::instance->end_step();
}

#pragma GCC visibility pop
