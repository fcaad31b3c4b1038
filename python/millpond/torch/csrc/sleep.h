// Pausing and resuming a tag on all the devices that have it, as one step.
#pragma once

#include <string>
#include <vector>

#include "allocator.h"

namespace millpond {

struct Failure {
  millpond_status status;
  std::string why;
};

inline thread_local std::string last_error;

// No exception may reach Python's ctypes.
template <typename Call>
millpond_status reported(Call call) {
  try {
    TORCH_CHECK(!in_forked_child, "CUDA cannot be used in a forked child");
    call();
    return MILLPOND_OK;
  } catch (const Failure& failure) {
    last_error = failure.why;
    return failure.status;
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return MILLPOND_DEVICE_ERROR;
}

// Makes `change` on each device. If one fails, those that it has changed get `undo`.
template <typename Change, typename Undo>
void on_all_or_none(Allocator& allocator, const char* name, Change change, Undo undo) {
  std::vector<std::function<void()>> undos;
  allocator.for_each_tag(name, [&](Device& device, Tag tag) {
    const auto before = stats_of(tag);
    if (const auto status = change(device, tag); status != MILLPOND_OK) {
      const Failure failure{status, millpond_last_error()};
      for (const auto& one : undos) one();
      throw failure;
    }
    undos.push_back([&device, tag, before, undo] { undo(device, tag, before); });
  });
}

inline void pause_tag(Allocator& allocator, const char* name, bool keep) {
  const auto undo = [](Device& device, Tag tag, const millpond_stats& before) {
    if (!before.is_paused) device.resume(tag);
  };
  on_all_or_none(
      allocator, name, [&](Device& device, Tag tag) { return device.pause(tag, keep); }, undo);
}

inline void resume_tag(Allocator& allocator, const char* name) {
  const auto resume = [&](Device& device, Tag tag) {
    const auto status = device.resume(tag);
    if (status != MILLPOND_OUT_OF_MEMORY) return status;
    // PyTorch's own allocator may have idle memory too.
    allocator.emptyCache(kNoPool);
    return device.resume(tag);
  };
  const auto undo = [](Device& device, Tag tag, const millpond_stats& before) {
    if (before.is_paused) device.pause(tag, before.kept > 0);
  };
  on_all_or_none(allocator, name, resume, undo);
}

}  // namespace millpond
