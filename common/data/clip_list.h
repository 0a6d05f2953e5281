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

// A prepared folder's clips by number: first those for training, each as often as it is repeated,
// and then the held-out ones. Reading is thread-safe.
class ClipList {
 public:
  // Small enough that the product of a clip's four sizes cannot overflow.
  static constexpr int64_t kMaxSide = 1 << 15;

  // A list in memory, which `Add` fills.
  ClipList() = default;
  void Add(StoredClip clip, int64_t repeats, bool validation);

  // A list that stays on disk, in the index that `dsv prepare` wrote for `size` entries.
  static absl::StatusOr<ClipList> OpenIndex(const std::filesystem::path& file, int64_t size);

  // Keeps a shared lock on the file that lists the clips, if the storage has locks. That needs no
  // right to write, and `dsv prepare --prune` spares the version meanwhile.
  void Lock(const std::filesystem::path& listing);

  int64_t size() const;
  absl::StatusOr<StoredClip> At(int64_t number) const;

 private:
  UniqueFd lock_;
  std::filesystem::path index_file_;
  UniqueFd index_;
  int64_t indexed_ = 0;

  std::deque<StoredClip> clips_;
  std::vector<uint32_t> training_;  // Places in clips_.
  std::vector<uint32_t> validation_;
};

}  // namespace dsv
