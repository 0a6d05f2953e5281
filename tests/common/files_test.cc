#include "common/system/files.h"

#include <gmock/gmock.h>

#include "tests/support/scratch_folder.h"

namespace dsv {
namespace {

TEST(Files, AnAtomicWriteReplacesTheFileAndLeavesNoDraft) {
  const ScratchFolder folder;
  const std::string large(200'000, '\0');
  ASSERT_TRUE(WriteFileAtomically(folder / "a", "old").ok());
  ASSERT_TRUE(WriteFileAtomically(folder / "a", large).ok());
  EXPECT_EQ(ReadFile(folder / "a").value(), large);

  ASSERT_TRUE(CreateFolders(folder / "b/c/").ok());
  EXPECT_FALSE(WriteFileAtomically(folder / "b", "a folder is in the way").ok());
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 2);
}

TEST(Files, ErrorsNameThePath) {
  const ScratchFolder folder;
  const absl::Status missing = ReadFile(folder / "none").status();
  EXPECT_TRUE(absl::IsNotFound(missing));
  EXPECT_THAT(std::string(missing.message()), testing::HasSubstr(folder / "none"));
  ASSERT_TRUE(WriteFileAtomically(folder / "a", "1234").ok());
  EXPECT_TRUE(ReadFile(folder / "a", 4).ok());
  EXPECT_TRUE(absl::IsInvalidArgument(ReadFile(folder / "a", 3).status()));
  EXPECT_FALSE(CreateFolders(folder / "a/b").ok());
}

TEST(Files, ALockHasOneHolder) {
  const ScratchFolder folder;
  UniqueFd held = LockFile(folder / "lock").value();
  EXPECT_TRUE(absl::IsFailedPrecondition(LockFile(folder / "lock").status()));
  held.Reset();
  EXPECT_TRUE(LockFile(folder / "lock").ok());
}

}  // namespace
}  // namespace dsv
