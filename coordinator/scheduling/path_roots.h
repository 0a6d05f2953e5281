#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace dsv::coordinator {

// Whether `path` is `folder` or is inside it, judging only by the paths' text.
bool IsWithin(const std::filesystem::path& path, const std::filesystem::path& folder);

// Returns `path` with links and ".." resolved as far as it exists, and with no trailing slash.
absl::StatusOr<std::filesystem::path> FollowLinks(const std::filesystem::path& path);

// The folders that jobs may read and write.
class PathRoots {
 public:
  // With no roots, every path is allowed. Each root must exist.
  static absl::StatusOr<PathRoots> Create(const std::vector<std::string>& roots);

  // Returns the path to use for the job key `key`. If there are roots, it resolves the path, and
  // returns PERMISSION_DENIED if the path or any link below it leads outside them.
  absl::StatusOr<std::string> Confine(const std::string& key, const std::string& path) const;

  bool empty() const { return roots_.empty(); }
  bool Allows(const std::filesystem::path& resolved) const;

 private:
  bool AllowsLinkTo(const std::filesystem::path& resolved) const;

  std::vector<std::filesystem::path> roots_;
};

}  // namespace dsv::coordinator
