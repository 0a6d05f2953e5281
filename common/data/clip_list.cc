#include "common/data/clip_list.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "absl/strings/match.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

// A line of the index is "FILE FRAMES HEIGHT WIDTH CAPTIONS", padded with spaces to this length.
constexpr int64_t kLineBytes = 80;

absl::Status Damaged(const std::filesystem::path& index) {
  return Invalid(index.string(), " is damaged; repeat the `dsv prepare`, which rebuilds it");
}

}  // namespace

void ClipList::Add(StoredClip clip, int64_t repeats, bool validation) {
  std::vector<uint32_t>& split = validation ? validation_ : training_;
  split.insert(split.end(), validation ? 1 : repeats, static_cast<uint32_t>(clips_.size()));
  clips_.push_back(std::move(clip));
}

absl::StatusOr<ClipList> ClipList::OpenIndex(const std::filesystem::path& file, int64_t size) {
  ClipList list;
  list.index_file_ = file;
  list.indexed_ = size;
  DSV_ASSIGN_OR_RETURN(list.index_, OpenFile(file, O_RDONLY));
  if (lseek(list.index_.get(), 0, SEEK_END) != size * kLineBytes) return Damaged(file);
  list.Lock(file);
  return list;
}

void ClipList::Lock(const std::filesystem::path& listing) {
  lock_ = OpenFile(listing, O_RDONLY).value_or(UniqueFd());
  flock(lock_.get(), LOCK_SH | LOCK_NB);
}

int64_t ClipList::size() const {
  return indexed_ + std::ssize(training_) + std::ssize(validation_);
}

absl::StatusOr<StoredClip> ClipList::At(int64_t number) const {
  if (!index_.valid()) {
    const int64_t held_out = number - std::ssize(training_);
    return clips_[held_out < 0 ? training_.at(number) : validation_.at(held_out)];
  }
  std::string line(kLineBytes, '\0');
  if (TEMP_FAILURE_RETRY(pread(index_.get(), line.data(), kLineBytes, number * kLineBytes)) < 0) {
    return FileError("read", index_file_);
  }
  StoredClip clip;
  auto& [frames, height, width] = clip.shape;
  std::istringstream fields(line);
  fields >> clip.file >> frames >> height >> width >> clip.captions;
  const auto [least, most] = std::minmax({frames, height, width, clip.captions});
  const bool inside = !clip.file.starts_with('/') && !absl::StrContains(clip.file, "..");
  if (!fields || least < 1 || most > kMaxSide || !inside) return Damaged(index_file_);
  return clip;
}

}  // namespace dsv
