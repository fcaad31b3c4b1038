// The workspaces that PyTorch keeps for cuBLAS. Each lies in whatever tag was current at the first
// matrix product on its stream, and all later products use it.
#pragma once

#include <map>
#include <shared_mutex>
#include <tuple>
#include <vector>

#include "common.h"

// As in ATen/cuda/CUDAContextLight.h, which would need the headers of four more CUDA libraries.
namespace at::cuda {

struct WorkspaceMapWithMutex {
#if SINCE(13)
  std::map<std::tuple<void*, void*>, std::pair<c10::DataPtr, size_t>> map;
#else
  std::map<std::tuple<void*, void*>, c10::DataPtr> map;
#endif
  std::shared_mutex mutex;
};

C10_IMPORT WorkspaceMapWithMutex& cublas_handle_stream_to_workspace();
C10_IMPORT WorkspaceMapWithMutex& cublaslt_handle_stream_to_workspace();

}  // namespace at::cuda

namespace millpond {

// Takes the chosen ones away from PyTorch, which makes others when it next needs them.
template <typename Chosen>
std::vector<c10::DataPtr> take_workspaces(Chosen chosen) {
  std::vector<c10::DataPtr> taken;
  for (auto* all : {&at::cuda::cublas_handle_stream_to_workspace(),
                    &at::cuda::cublaslt_handle_stream_to_workspace()}) {
    const std::unique_lock guard(all->mutex);
    for (auto entry = all->map.begin(); entry != all->map.end();) {
#if SINCE(13)
      c10::DataPtr& data = entry->second.first;
#else
      c10::DataPtr& data = entry->second;
#endif
      if (chosen(data.get())) {
        taken.push_back(std::move(data));
        entry = all->map.erase(entry);
      } else {
        ++entry;
      }
    }
  }
  return taken;
}

}  // namespace millpond
