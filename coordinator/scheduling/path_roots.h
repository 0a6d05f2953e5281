#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace dsv::coordinator {

// Whether `path` is `folder` or lies in it, going by their names alone.
bool IsWithin(const std::filesystem::path& path, const std::filesystem::path& folder);

// `path` with every link and ".." followed as far as it exists, and no closing slash.
absl::StatusOr<std::filesystem::path> FollowLinks(const std::filesystem::path& path);

// The folders that jobs may read and write.
class PathRoots {
 public:
  // With no roots, every path is allowed. Each root must exist.
  static absl::StatusOr<PathRoots> Create(const std::vector<std::string>& roots);

  // Returns the path that a job should use for the job key `key`. With roots, that is the resolved
  // path, and it is PERMISSION_DENIED if it or any link below it leads out of them.
  absl::StatusOr<std::string> Confine(const std::string& key, const std::string& path) const;

  bool empty() const { return roots_.empty(); }
  bool Allows(const std::filesystem::path& resolved) const;

 private:
  bool AllowsLinkTo(const std::filesystem::path& resolved) const;

  std::vector<std::filesystem::path> roots_;
};

}  // namespace dsv::coordinator
