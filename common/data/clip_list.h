#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/data/manifest.h"
#include "common/system/files.h"

namespace dsv {

// What training needs to know of a clip.
struct StoredClip {
  std::string file;
  ClipShape shape;
  int64_t captions = 1;

  bool operator==(const StoredClip&) const = default;
};

// Lists a prepared folder's clips by number. The training clips come first, each listed once per
// repeat, and the validation clips follow. Reading is thread-safe.
class ClipList {
 public:
  // Small enough that the product of a clip's four sizes cannot overflow.
  static constexpr int64_t kMaxSide = 1 << 15;

  // A list in memory, which `Add` fills.
  ClipList() = default;
  void Add(StoredClip clip, int64_t repeats, bool validation);

  // A list that stays on disk, in the index that `dsv prepare` wrote for `size` entries.
  static absl::StatusOr<ClipList> OpenIndex(const std::filesystem::path& file, int64_t size);

  // Takes a shared lock on the file that lists the clips, so that `dsv prepare --prune` keeps this
  // version. It needs no write permission, and does nothing if the storage has no locks.
  void Lock(const std::filesystem::path& listing);

  int64_t size() const;
  absl::StatusOr<StoredClip> At(int64_t number) const;

 private:
  UniqueFd lock_;
  std::filesystem::path index_file_;
  UniqueFd index_;
  int64_t indexed_ = 0;

  std::deque<StoredClip> clips_;
  std::vector<uint32_t> training_;  // Indices into clips_.
  std::vector<uint32_t> validation_;
};

}  // namespace dsv
