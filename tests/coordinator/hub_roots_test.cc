// Roots in a Hugging Face cache whose repositories share a store of blobs.

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "coordinator/scheduling/path_roots.h"
#include "tests/support/scratch_folder.h"

namespace dsv::coordinator {
namespace {

namespace fs = std::filesystem;

TEST(HubRootsTest, ASnapshotReachesItsOwnBlobsInTheSharedStore) {
  const ScratchFolder folder;
  const fs::path cache = folder / "hub", repository = cache / "models--a--b";
  const fs::path snapshot = repository / "snapshots/1";
  for (const fs::path& path : {snapshot / "vae", repository / "blobs", cache / "blobs/ab"}) {
    fs::create_directories(path);
  }
  std::ofstream(cache / "blobs/.huggingface-shared-blobs") << "1\n";
  fs::create_symlink("../../blobs/ab/ours", repository / "blobs/etag");
  fs::create_symlink("../../../blobs/etag", snapshot / "vae/weights");
  for (const fs::path& root : {snapshot, snapshot / "vae", snapshot.parent_path(), repository}) {
    const PathRoots roots = *PathRoots::Create({root});
    EXPECT_TRUE(roots.Confine("model", snapshot / "vae").ok()) << root;
    EXPECT_FALSE(roots.Confine("output", cache / "blobs/ab/ours").ok()) << root;
  }
  fs::create_symlink("../../../blobs/ab/theirs", snapshot / "other");
  EXPECT_FALSE(PathRoots::Create({snapshot})->Confine("model", snapshot).ok());
}

}  // namespace
}  // namespace dsv::coordinator
