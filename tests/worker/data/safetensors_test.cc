#include "worker/io/safetensors.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>

#include "common/system/files.h"
#include "tests/support/mutation.h"
#include "tests/support/scratch_folder.h"
#include "worker/io/errors.h"
#include "worker/io/tensor_files.h"

namespace dsv::trainer {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class SafetensorsTest : public ::testing::Test {
 protected:
  // Of `header` and 64 bytes of data.
  SafetensorsFile Open(const std::string& header) {
    const uint64_t length = header.size();
    return OpenBytes(std::string(reinterpret_cast<const char*>(&length), 8) + header +
                     std::string(64, '\7'));
  }

  SafetensorsFile OpenBytes(const std::string& bytes) {
    std::filesystem::remove(file_);
    std::ofstream(file_, std::ios::binary) << bytes;
    return SafetensorsFile(file_);
  }

  ScratchFolder folder_;
  std::filesystem::path file_ = folder_ / "tensors.safetensors";
};

TEST_F(SafetensorsTest, GivesBackWhatWasWritten) {
  const TensorMap tensors = {{"odd", at::randn({3}).to(at::kBFloat16)},
                             {"strided", at::randn({3, 5}, at::kDouble).t()},
                             {"empty", at::zeros({2, 0})},
                             {"scalar", at::full({}, 7, at::kLong)},
                             {"flags", at::arange(5) > 2}};
  const FileDigest digest = WriteSafetensors(file_, tensors, {{"key", "value"}});
  EXPECT_EQ(digest, DigestFile(file_));

  const SafetensorsFile file(file_);
  EXPECT_EQ(file.metadata().at("key"), "value");
  ASSERT_EQ(file.entries().size(), tensors.size());
  for (const auto& [name, tensor] : file.ReadAll()) {
    EXPECT_EQ(tensor.scalar_type(), tensors.at(name).scalar_type()) << name;
    EXPECT_TRUE(tensor.equal(tensors.at(name))) << name;
    EXPECT_EQ(file.entries().at(name).file_offset % tensor.element_size(), 0) << name;
  }
}

TEST_F(SafetensorsTest, TheDigestIsStandardCrc32) {
  std::ofstream(file_) << "123456789";
  EXPECT_EQ(DigestFile(file_), (FileDigest{9, 0xcbf43926}));
}

TEST_F(SafetensorsTest, NamesWhatIsWrongWithAHeader) {
  const std::pair<std::string, std::string> cases[] = {
      {"[]", "allowed: an object"},
      {std::string(100, '['), "levels deep"},
      {R"({"a":{"dtype":"F8","shape":[],"data_offsets":[0,1]}})", "a.dtype is \"F8\""},
      {R"({"a":{"dtype":"F32","shape":[-1],"data_offsets":[0,4]}})", "a.shape[0] is -1"},
      {R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}})", "a range of 8 bytes"},
      {R"({"a":{"dtype":"F32","shape":[17],"data_offsets":[0,68]}})", "from 0 to 64"},
      {R"({"a":{"dtype":"U8","shape":[0,4294967296,4294967296],"data_offsets":[0,0]}})", "2^48"},
      {R"({"__metadata__":{"a":1}})", "allowed: text"}};
  for (const auto& wrong : cases) {
    EXPECT_THAT([&] { Open(wrong.first); }, ThrowsMessage<JobError>(HasSubstr(wrong.second)));
  }
}

TEST_F(SafetensorsTest, RefusesAFileCutAnywhere) {
  WriteSafetensors(file_, {{"a", at::ones({5})}});
  const std::string whole = *ReadFile(file_);
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(OpenBytes(whole.substr(0, size)), JobError) << size;
  }
  EXPECT_THROW(OpenBytes(std::string(8, '\xff') + whole.substr(8)), JobError);
  EXPECT_THROW(SafetensorsFile{folder_.path()}, JobError);
}

TEST_F(SafetensorsTest, AnyDamagedHeaderIsReadOrRefused) {
  const std::string header = R"({"__metadata__":{"begin/a":"3"},)"
                             R"("a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
                             R"("b":{"dtype":"BOOL","shape":[5,8],"data_offsets":[24,64]},)"
                             R"("c":{"dtype":"I64","shape":[0,1,1],"data_offsets":[64,64]}})";
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  int read = 0;
  int refused = 0;
  for (int round = 0; round < 5000; ++round) {
    try {
      Open(Mutate(header, random)).ReadAll();
      TensorFiles({file_}).Read("a", 4, 2);
      ++read;
    } catch (const JobError&) {
      ++refused;
    }
  }
  EXPECT_GT(read, 20);
  EXPECT_GT(refused, 1000);
}

TEST_F(SafetensorsTest, JoinsPiecesAndNoticesAGap) {
  const at::Tensor whole = at::arange(10);
  std::vector<std::filesystem::path> files;
  for (const auto& [begin, end] : {std::pair(3, 7), std::pair(0, 3), std::pair(8, 10)}) {
    files.push_back(folder_ / std::to_string(begin));
    WriteSafetensors(files.back(), {{"a", whole.slice(0, begin, end)}},
                     {{"begin/a", std::to_string(begin)}});
  }
  const TensorFiles pieces(files);
  EXPECT_TRUE(pieces.Read("a", 1, 5).equal(whole.slice(0, 1, 6)));
  EXPECT_TRUE(pieces.Read("a", 9, 1).equal(whole.slice(0, 9, 10)));
  EXPECT_THAT([&] { pieces.Read("a", 0, 10); },
              ThrowsMessage<JobError>(HasSubstr("lacks element 7 of a")));
}

}  // namespace
}  // namespace dsv::trainer
