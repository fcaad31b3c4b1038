// A device's memory as the segments of PyTorch's snapshots.
//
// A live block is shown at its tensor's address, which may be in a stitch, and all else at home.
// So each reserved byte is shown once. A segment is a run of them with one pool and one stream.
#pragma once

#include <map>
#include <vector>

#include "private_pools.h"

namespace millpond {

inline std::vector<caching::SegmentInfo> segments_of(DeviceIndex device, Ledger& ledger,
                                                     const PrivatePools& pools) {
  struct Part {
    caching::BlockInfo info;
    PoolId pool;
    cudaStream_t stream = nullptr;
  };
  std::map<uint64_t, Part> parts;
  const auto add = [&](const void* pointer, const Block& block) -> caching::BlockInfo& {
    Part& part = parts[reinterpret_cast<uint64_t>(pointer)] = {{}, block.pool, block.stream};
    part.info.size = block.size;
    return part.info;
  };
  pools.for_each_kept([&](const void* pointer, const Block& block) {
    if (!ledger.is_paused(block.tag)) add(pointer, block);
  });
  for (const auto& [pointer, block] : ledger.blocks()) {
    auto& info = add(pointer, block);
    info.requested_size = block.requested;
    info.allocated = info.active = true;
    info.context_when_allocated = block.stack;
  }
  std::vector<millpond_extent> freed;
  const auto collect = [](void* into, const millpond_extent* extent) {
    static_cast<std::vector<millpond_extent>*>(into)->push_back(*extent);
  };
  for (const Tag tag : ledger.tags().all()) check(millpond_list_freed(tag, collect, &freed));
  for (const auto& extent : freed) {
    Part& part = parts[extent.address] = {{}, pools.owner(extent.group)};
    part.info.size = extent.size;
  }

  std::vector<caching::SegmentInfo> segments;
  for (const auto& [address, part] : parts) {
    auto* last = segments.empty() ? nullptr : &segments.back();
    const bool streams_differ =
        last && last->active_size && part.info.active && last->stream != part.stream;
    if (!last || last->address + last->total_size != address ||
        last->owner_private_pool_id != part.pool || streams_differ) {
      last = &segments.emplace_back();
      last->device = device;
      last->address = address;
      last->owner_private_pool_id = part.pool;
      last->is_large = true;
      last->is_expandable = ledger.is_paged();
    }
    last->total_size += part.info.size;
    if (part.info.active) {
      last->stream = part.stream;
      last->requested_size += part.info.requested_size;
      last->allocated_size = last->active_size += part.info.size;
    }
    last->blocks.push_back(part.info);
  }
  return segments;
}

}  // namespace millpond
