#include "worker/checkpoint/checkpoint.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/data/json_fields.h"
#include "common/job/proto_json.h"
#include "common/system/files.h"
#include "models/stored/pretrained.h"
#include "worker/checkpoint/export.h"
#include "worker/engine/agreement.h"
#include "worker/engine/weights/optimizer.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;

constexpr char kFormat[] = "dsv-checkpoint";
constexpr int kFormatVersion = 1;
constexpr char kIndexFile[] = "checkpoint.json";
constexpr char kStateFile[] = "state.json";
constexpr char kConfigFile[] = "config.json";
constexpr char kAttentionFile[] = "attention.safetensors";
constexpr char kFrozenLoraFile[] = "frozen_changes.safetensors";  // Only some LoRA jobs have one.
constexpr char kOrderFile[] = "sample_order.json";  // Only some resumed runs have one.
constexpr char kShardPrefix[] = "shard-";

struct Index {
  int shards = 0;
  FileDigests files;
};

Index ReadIndex(const fs::path& file) {
  constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
  constexpr size_t kMaxBytes = 64 << 20;
  try {
    const nlohmann::json document = ParseJson(OrThrow(ReadFile(file, kMaxBytes)));
    const JsonField root(document);
    CheckFormat(root, kFormat, kFormatVersion);
    Index index{.shards = static_cast<int>(root["shards"].Integer(1, 1 << 16))};
    std::vector<std::string> names = {kStateFile, kConfigFile, kAttentionFile};
    for (const char* name : {kFrozenLoraFile, kOrderFile}) {
      if (root["files"][name].present()) names.emplace_back(name);
    }
    for (int rank = 0; rank < index.shards; ++rank) names.push_back(ShardFileName(rank));
    for (const std::string& name : names) {
      const JsonField entry = root["files"][name];
      index.files[name] = {entry["bytes"].Integer(0, kMax), entry["crc32"].Integer(0, kMax)};
    }
    if (root["files"].Keys().size() != names.size()) root["shards"].Refuse("as many as are listed");
    return index;
  } catch (const JsonError& error) {
    throw JobError(absl::StrCat(file.string(), ": ", error.what()));
  }
}

void CheckFiles(const fs::path& folder, const FileDigests& files,
                const attention::ProcessGroup& ranks) {
  int turn = 0;
  for (const auto& [name, expected] : files) {
    if (turn++ % ranks.size() != ranks.rank()) continue;
    if (const FileDigest found = DigestFile(folder / name); found != expected) {
      throw JobError(absl::StrFormat(
          "%s is damaged: it has %d bytes with CRC-32 %08x, but was written with %d and %08x",
          (folder / name).string(), found.bytes, found.crc32, expected.bytes, expected.crc32));
    }
  }
}

v1::CheckpointState ReadState(const fs::path& file) {
  v1::CheckpointState state;
  const absl::Status status = JsonToMessage(OrThrow(ReadFile(file)), state);
  if (!status.ok()) throw JobError(absl::StrCat(file.string(), ": ", status.message()));
  return state;
}

OrderRestart ReadOrderRestart(const fs::path& file) {
  const nlohmann::json document = ParseJson(OrThrow(ReadFile(file)));
  return {document.at("step").get<int64_t>(), document.at("unused").get<std::vector<int64_t>>()};
}

std::shared_ptr<const TensorFiles> OpenShards(const fs::path& folder, size_t count) {
  std::vector<fs::path> shards(count);
  for (size_t rank = 0; rank < count; ++rank) shards[rank] = folder / ShardFileName(rank);
  return std::make_shared<TensorFiles>(shards);
}

WeightSource SlotSource(std::shared_ptr<const TensorFiles> shards, std::string slot) {
  return [shards = std::move(shards), slot = std::move(slot)](const model::Parameter& parameter,
                                                              int64_t begin, int64_t count) {
    return shards->Read(SlotName(slot, parameter), begin, count);
  };
}

// Returns the tensors that carry `expert`'s prefix (see OfExpert), with the prefix removed.
TensorMap TensorsOfExpert(const TensorMap& all, const std::string& expert) {
  const std::string prefix = OfExpert(expert, "");
  TensorMap tensors;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with(prefix)) tensors[name.substr(prefix.size())] = tensor;
  }
  return tensors;
}

// Writes the LoRA files that `dsv export` would write. The index omits them, since resuming does
// not need them.
void WriteReadyLoras(const fs::path& folder, const CheckpointCommon& common, size_t shard_count) {
  const v1::JobSpec& job = common.state.job();
  if (job.lora().rank() == 0) return;
  const auto shards = OpenShards(folder, shard_count);
  const char* slot = job.training().ema_decay() > 0 ? Optimizer::kAverage : Optimizer::kWeight;
  for (const ExpertSpec& expert : ExpertsOf(job.model())) {
    if (!expert.learns) continue;
    Exporter(common.state, common.shape, expert)
        .WriteLora(SlotSource(shards, OfExpert(expert.name, slot)),
                   TensorsOfExpert(common.frozen_lora, expert.name), {.folder = folder});
  }
}

}  // namespace

std::string ShardFileName(int rank) {
  return absl::StrFormat("%s%05d.safetensors", kShardPrefix, rank);
}

std::string OfExpert(const std::string& expert, const std::string& name) {
  return expert.empty() ? name : absl::StrCat(expert, ".", name);
}

std::string SlotName(const std::string& slot, const model::Parameter& parameter) {
  return absl::StrCat(slot, "/", parameter.name);
}

void WriteCheckpointCommon(const fs::path& folder, const CheckpointCommon& common,
                           FileDigests shards) {
  nlohmann::json index = {
      {"format", kFormat}, {"format_version", kFormatVersion}, {"shards", shards.size()}};
  WriteReadyLoras(folder, common, shards.size());
  FileDigests files = std::move(shards);
  files[kAttentionFile] = WriteSafetensors(folder / kAttentionFile, common.attention);
  if (!common.frozen_lora.empty()) {
    files[kFrozenLoraFile] = WriteSafetensors(folder / kFrozenLoraFile, common.frozen_lora);
  }
  std::map<std::string, std::string> texts = {
      {kStateFile, OrThrow(MessageToJson(common.state, {.zeros = false, .indented = true}))},
      {kConfigFile, FamilyOf(common.shape).ToConfig(common.shape)}};
  if (const OrderRestart& restart = common.order_restart; restart.step > 0) {
    texts[kOrderFile] = nlohmann::json{{"step", restart.step}, {"unused", restart.unused}}.dump();
  }
  for (const auto& [name, text] : texts) {
    OrThrow(WriteFileAtomically(folder / name, text));
    files[name] = DigestFile(folder / name);
  }
  for (const auto& [name, digest] : files) {
    index["files"][name] = {{"bytes", digest.bytes}, {"crc32", digest.crc32}};
  }
  OrThrow(WriteFileAtomically(folder / kIndexFile, index.dump(2) + "\n"));
}

Checkpoint::Checkpoint(const fs::path& folder, const attention::ProcessGroup& ranks)
    : folder_(folder) {
  Index index;
  RunOnAllOrNone(ranks, [&] {
    index = ReadIndex(folder / kIndexFile);
    CheckFiles(folder, index.files, ranks);
  });
  RunOnAllOrNone(ranks, [&] {
    state_ = ReadState(folder / kStateFile);
    shape_ = OrThrow(ReadModelConfig(folder / kConfigFile));
    if (index.files.contains(kOrderFile)) order_restart_ = ReadOrderRestart(folder / kOrderFile);
    has_frozen_lora_ = index.files.contains(kFrozenLoraFile);
    shards_ = OpenShards(folder, index.shards);
  });
}

v1::ExpertState Checkpoint::StateOf(const std::string& expert) const {
  const auto found = std::ranges::find(state_.experts(), expert, &v1::ExpertState::name);
  if (found != state_.experts().end()) return *found;
  v1::ExpertState only;
  only.set_steps(state_.step());
  only.set_updates(state_.updates());
  return only;
}

TensorMap Checkpoint::ReadAttention(const std::string& expert) const {
  return TensorsOfExpert(SafetensorsFile(folder_ / kAttentionFile).ReadAll(), expert);
}

TensorMap Checkpoint::ReadFrozenLora(const std::string& expert) const {
  if (!has_frozen_lora_) return {};
  return TensorsOfExpert(SafetensorsFile(folder_ / kFrozenLoraFile).ReadAll(), expert);
}

bool Checkpoint::HasSlot(const std::string& slot) const {
  const std::string expert = state_.experts().empty() ? "" : state_.experts(0).name();
  return shards_->HasNameStartingWith(OfExpert(expert, slot) + "/");
}

std::string Checkpoint::ChooseSlot(const std::string& weights) const {
  if (weights != "trained" && HasSlot(Optimizer::kAverage)) return Optimizer::kAverage;
  if (weights == "ema") {
    throw JobError("--weights is ema, but the job kept no average: its training.ema_decay was 0");
  }
  return Optimizer::kWeight;
}

WeightSource Checkpoint::Slot(const std::string& expert, const std::string& slot) const {
  return SlotSource(shards_, OfExpert(expert, slot));
}

}  // namespace dsv::trainer
