#include "coordinator/scheduling/path_roots.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/system/printable.h"
#include "common/system/status_macros.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxPathBytes = 4096;
constexpr int kMaxLinks = 40;  // The kernel has the same limit.

fs::path WithoutClosingSlash(const fs::path& path) {
  return path.has_filename() ? path : path.parent_path();
}

// Unlike weakly_canonical, this follows a link whose target does not exist yet, and one that comes
// after "missing/..".
bool Follow(const fs::path& path, fs::path& resolved, int& links) {
  for (const fs::path& part : path) {
    if (part.empty() || part == ".") continue;
    resolved = part == ".." ? resolved.parent_path() : resolved / part;
    std::error_code not_a_link;
    const fs::path target = fs::read_symlink(resolved, not_a_link);
    if (not_a_link) continue;
    resolved = resolved.parent_path();
    ++links;
    if (links > kMaxLinks || !Follow(target, resolved, links)) return false;
  }
  return true;
}

// Returns the Hugging Face repository's folder if `root` is in a snapshot, or else `root` itself.
fs::path RepositoryOf(const fs::path& root) {
  for (fs::path folder = root; folder.has_relative_path(); folder = folder.parent_path()) {
    if (folder.filename() == "snapshots") return folder.parent_path();
  }
  return root;
}

bool IsBlobOf(const fs::path& repository, const fs::path& resolved) {
  if (resolved.parent_path() == repository / "blobs") return true;
  const fs::path store = repository.parent_path() / "blobs";
  std::error_code error;
  if (resolved.parent_path().parent_path() != store ||
      !fs::exists(store / ".huggingface-shared-blobs", error)) {
    return false;
  }
  // The cache's shared store also holds other repositories' files, so allow only this one's.
  for (fs::directory_iterator blob(repository / "blobs", error); blob != fs::directory_iterator();
       blob.increment(error)) {
    if (FollowLinks(blob->path()).value_or("") == resolved) return true;
  }
  return false;
}

}  // namespace

bool IsWithin(const fs::path& path, const fs::path& folder) {
  const fs::path prefix = WithoutClosingSlash(folder);
  return std::mismatch(prefix.begin(), prefix.end(), path.begin(), path.end()).first ==
         prefix.end();
}

absl::StatusOr<fs::path> FollowLinks(const fs::path& path) {
  std::error_code error;
  fs::path resolved;
  int links = 0;
  if (!Follow(fs::absolute(path, error), resolved, links) || error) {
    return Invalid(Printable(path.string()) + " does not lead anywhere");
  }
  return resolved;
}

absl::StatusOr<PathRoots> PathRoots::Create(const std::vector<std::string>& roots) {
  PathRoots result;
  for (const std::string& root : roots) {
    if (std::error_code error; !fs::is_directory(root, error)) {
      return Invalid("--root is ", root, "; allowed: a folder");
    }
    DSV_ASSIGN_OR_RETURN(result.roots_.emplace_back(), FollowLinks(root));
  }
  return result;
}

absl::StatusOr<std::string> PathRoots::Confine(const std::string& key,
                                               const std::string& path) const {
  const std::string subject = absl::StrCat(key, " is ", Printable(path.substr(0, kMaxPathBytes)));
  if (!path.starts_with('/') || path.size() > kMaxPathBytes ||
      path.find('\0') != std::string::npos) {
    return Invalid(subject + "; allowed: an absolute path");
  }
  DSV_ASSIGN_OR_RETURN(const fs::path resolved, FollowLinks(path));
  if (roots_.empty()) {
    // Workers may reach the storage only by the given path, so keep that path if it is equivalent.
    const fs::path normal = WithoutClosingSlash(fs::path(path).lexically_normal());
    return (FollowLinks(normal).value_or("") == resolved ? normal : resolved).string();
  }
  const std::string allowed = absl::StrCat(
      "; allowed: a path that stays within ",
      absl::StrJoin(roots_, " or ", [](std::string* out, const fs::path& root) { *out += root; }));
  if (!Allows(resolved)) return absl::PermissionDeniedError(subject + allowed);

  std::set<fs::path> seen = {resolved};
  for (std::vector<fs::path> pending = {resolved}; !pending.empty();) {
    std::error_code error;
    fs::recursive_directory_iterator entry(pending.back(),
                                           fs::directory_options::skip_permission_denied, error);
    pending.pop_back();
    for (; entry != fs::recursive_directory_iterator(); entry.increment(error)) {
      if (!entry->is_symlink(error)) continue;
      DSV_ASSIGN_OR_RETURN(const fs::path target, FollowLinks(entry->path()));
      if (!AllowsLinkTo(target)) {
        return absl::PermissionDeniedError(absl::StrCat(subject, ", where the link ",
                                                        Printable(entry->path().string()),
                                                        " leads out", allowed));
      }
      if (seen.insert(target).second) pending.push_back(target);
    }
  }
  return resolved.string();
}

// A Hugging Face snapshot, CACHE/REPO/snapshots/COMMIT, holds only links to the files in
// REPO/blobs. Those may be links in turn, to a store that all of the cache's repositories share.
bool PathRoots::AllowsLinkTo(const fs::path& resolved) const {
  return Allows(resolved) || std::ranges::any_of(roots_, [&](const fs::path& root) {
           return IsBlobOf(RepositoryOf(root), resolved);
         });
}

bool PathRoots::Allows(const fs::path& resolved) const {
  return std::ranges::any_of(roots_,
                             [&](const fs::path& root) { return IsWithin(resolved, root); });
}

}  // namespace dsv::coordinator
