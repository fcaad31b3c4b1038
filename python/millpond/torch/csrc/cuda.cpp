// What Python calls to put millpond in the place of PyTorch's allocators of GPU and pinned memory.
#include <pthread.h>

#include "allocator.h"
#include "pinned.h"
#include "sleep.h"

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

// Returns the name that was set before.
extern "C" const char* millpond_torch_set_tag(const char* name) {
  return std::exchange(current_tag, name);
}

extern "C" millpond_status millpond_torch_pause(const char* name, bool keep) {
  return reported([&] { pause_tag(*Allocator::instance, name, keep); });
}

extern "C" millpond_status millpond_torch_resume(const char* name) {
  return reported([&] { resume_tag(*Allocator::instance, name); });
}

// Adds to four figures.
extern "C" millpond_status millpond_torch_tag_stats(const char* name, uint64_t* figures) {
  return reported([&] {
    Allocator::instance->for_each_tag(name, [&](Device&, Tag tag) {
      const auto stats = stats_of(tag);
      uint64_t* next = figures;
      for (const auto bytes : {stats.live, stats.reserved, stats.paused, stats.kept})
        *next++ += bytes;
    });
  });
}

// Leaves `handle` as it was for memory that PyTorch's own allocator made.
extern "C" millpond_status millpond_torch_share(void* pointer, char* handle) {
  return reported([&] { Allocator::instance->share(pointer, handle); });
}

// Why the last of those failed on this thread.
extern "C" const char* millpond_torch_error() { return last_error.c_str(); }

#pragma GCC visibility pop
