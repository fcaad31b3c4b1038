// The named pools of one device, and the name that each thread allocates under.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common.h"

namespace millpond {

// What the C library takes as `device`: a device's index, or a tag's number.
using Tag = int;

// Python keeps the text alive for as long as it is set.
inline thread_local const char* current_tag = nullptr;

class Tags {
 public:
  explicit Tags(DeviceIndex device) : all_{device} {}

  // The default pool, and then each tag.
  const std::vector<Tag>& all() const { return all_; }

  Tag current() { return current_tag ? open(current_tag) : all_.front(); }

  std::optional<Tag> find(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? std::nullopt : std::optional(found->second);
  }

  // Empty for the default pool.
  std::string name(Tag tag) const {
    for (const auto& [name, one] : by_name_) {
      if (one == tag) return name;
    }
    return "";
  }

  uint64_t sum(uint64_t millpond_stats::* column) const {
    uint64_t sum = 0;
    for (const Tag tag : all_) sum += stats_of(tag).*column;
    return sum;
  }

 private:
  Tag open(const char* name) {
    if (const auto known = find(name)) return *known;
    Tag tag = 0;
    check(millpond_open_tag(all_.front(), name, &tag));
    all_.push_back(tag);
    return by_name_[name] = tag;
  }

  std::vector<Tag> all_;
  std::map<std::string, Tag, std::less<>> by_name_;
};

}  // namespace millpond
