#include "worker/checkpoint/checkpoint_writer.h"

#include <ATen/ATen.h>

#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/run/run_layout.h"
#include "common/system/files.h"
#include "worker/engine/agreement.h"
#include "worker/io/errors.h"

namespace dsv::trainer {

CheckpointWriter::CheckpointWriter(std::filesystem::path folder, attention::ProcessGroup ranks)
    : folder_(std::move(folder)), ranks_(std::move(ranks)) {}

std::filesystem::path CheckpointWriter::Path(const char* suffix) const {
  return folder_ / absl::StrFormat("step-%08d%s", common_.state.step(), suffix);
}

void CheckpointWriter::Start(CheckpointCommon common, const SlotSlices& slots) {
  common_ = std::move(common);
  TensorMap tensors;
  Metadata metadata;
  for (const auto& [slot, slices] : slots) {
    for (const Slice& slice : slices) {
      const std::string name = SlotName(slot, *slice.parameter);
      tensors[name] = slice.values;
      metadata[TensorFiles::kBeginPrefix + name] = std::to_string(slice.begin);
    }
  }
  shard_ = std::async(std::launch::async,
                      [folder = folder_, file = Path(kPartialSuffix) / ShardFileName(ranks_.rank()),
                       tensors = std::move(tensors), metadata = std::move(metadata)]() mutable {
                        OrThrow(CreateFolder(folder));
                        OrThrow(CreateFolder(file.parent_path()));
                        return WriteSafetensors(file, std::exchange(tensors, {}), metadata);
                      });
}

bool CheckpointWriter::writing() const {
  return shard_.valid() && shard_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

FileDigests CheckpointWriter::GatherDigests(const FileDigest& own) const {
  const at::Tensor all = at::empty({ranks_.size() * 2}, at::kLong);
  ranks_.AllGather(all, at::tensor({own.bytes, own.crc32}, at::kLong)).Wait();
  const int64_t* values = all.const_data_ptr<int64_t>();
  FileDigests digests;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    digests[ShardFileName(rank)] = {values[2 * rank], values[2 * rank + 1]};
  }
  return digests;
}

v1::Checkpoint CheckpointWriter::Finish() {
  try {
    FileDigest own;
    RunOnAllOrNone(ranks_, [&] { own = shard_.get(); });
    const FileDigests shards = GatherDigests(own);
    RunOnAllOrNone(ranks_, [&] {
      if (ranks_.rank() != 0) return;
      WriteCheckpointCommon(Path(kPartialSuffix), common_, shards);
      // An earlier try may have renamed the folder, and then failed before reporting it.
      std::error_code ignored;
      std::filesystem::remove_all(Path(""), ignored);
      OrThrow(RenameDurably(Path(kPartialSuffix), Path("")));
    });
  } catch (const JobError& error) {
    // Every rank tries to clean up, since the first rank that fails gets the others killed.
    std::error_code ignored;
    std::filesystem::remove_all(Path(kPartialSuffix), ignored);
    throw JobError(absl::StrCat("the checkpoint of step ", common_.state.step(),
                                " was not written, and earlier ones are unharmed: ", error.what()),
                   error.transient());
  }
  v1::Checkpoint written;
  written.set_step(common_.state.step());
  written.set_path(Path("").string());
  return written;
}

}  // namespace dsv::trainer
