#include "worker/checkpoint/export.h"

#include <ATen/ATen.h>

#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/job/job_key.h"
#include "common/system/files.h"
#include "common/system/version.h"
#include "worker/checkpoint/lora_file.h"
#include "worker/engine/rank_model.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;
using model::Parameter;
using model::ParameterKind;

constexpr char kModelStem[] = "diffusion_pytorch_model";

// Those of `words` that are not empty, with underscores between.
std::string Joined(std::vector<std::string> words) {
  std::erase(words, "");
  return absl::StrJoin(words, "_");
}

std::string NoiseWords(const ExpertSpec& expert) {
  return expert.name.empty() ? "" : expert.name + "_noise";
}

at::ScalarType StoredType(const Parameter& parameter, const ExportTarget& target) {
  return parameter.kind == ParameterKind::kPrecise ? at::kFloat : target.dtype;
}

// The parameters' places, for each file.
std::vector<std::vector<size_t>> SplitIntoFiles(const model::Parameters& parameters,
                                                const ExportTarget& target) {
  std::vector<std::vector<size_t>> files;
  int64_t room = 0;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const Parameter& parameter = parameters[index];
    if (parameter.kind == ParameterKind::kAdapter) continue;
    const int64_t bytes = parameter.elements() * c10::elementSize(StoredType(parameter, target));
    if (bytes > room) {
      files.emplace_back();
      room = target.stem.empty() ? target.max_file_bytes : std::numeric_limits<int64_t>::max();
    }
    files.back().push_back(index);
    room -= bytes;
  }
  return files;
}

}  // namespace

Exporter::Exporter(const v1::CheckpointState& state, const ModelShape& shape, ExpertSpec expert)
    : state_(state),
      expert_(std::move(expert)),
      lora_(LoraOf(state.job(), shape)),
      model_(model::MakeModel(shape, {lora_})) {}

void Exporter::WriteLora(const WeightSource& source, const ExportTarget& target) const {
  const v1::JobSpec& job = state_.job();
  // The file is for sharing, so it names no folder.
  fs::path base = job.model().pretrained();
  if (base.filename() == "transformer") base = base.parent_path();
  if (base.parent_path().filename() == "snapshots") base = base.parent_path().parent_path();
  Metadata metadata = {{"format", "pt"},
                       {"software", absl::StrCat("DSV ", std::string(Version()))},
                       {"name", job.name()},
                       {"family", model_->shape().family},
                       {"base_model", base.filename()},
                       {"step", absl::StrCat(state_.step())},
                       {"rank", absl::StrCat(lora_.rank)},
                       {"layers", absl::StrJoin(lora_.layers, ",")},
                       {"timestep_shift", absl::StrCat(job.training().timestep_shift())}};
  if (!expert_.name.empty()) metadata["expert"] = expert_.name;
  for (const LoraFormat& format : FamilyOf(model_->shape()).LoraFormats()) {
    TensorMap tensors = LoraTensors(*model_, lora_.scale, source, format);
    for (auto& [key, tensor] : tensors) tensor = tensor.to(target.dtype);
    std::string name = Joined(
        {target.stem, NoiseWords(expert_), format.reader, target.stem.empty() ? "lora" : ""});
    if (target.stem.empty() && name == "lora") name = "pytorch_lora_weights";
    WriteSafetensors(target.folder / (name + ".safetensors"), tensors, metadata);
  }
}

void Exporter::WriteModel(const WeightSource& source, const ExportTarget& target) const {
  const bool one_file = !target.stem.empty();
  const fs::path folder = one_file || expert_.name.empty()
                              ? target.folder
                              : target.folder / (NoiseWords(expert_) + "_model");
  OrThrow(CreateFolders(folder));
  const std::vector<std::vector<size_t>> files = SplitIntoFiles(model_->parameters(), target);
  nlohmann::json weight_map;
  size_t bytes = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name =
        absl::StrCat(one_file ? Joined({target.stem, NoiseWords(expert_)}) : kModelStem,
                     files.size() == 1 ? "" : absl::StrFormat("-%05d-of-%05d", i + 1, files.size()),
                     ".safetensors");
    TensorMap tensors;
    for (const size_t index : files[i]) {
      const Parameter& parameter = model_->parameters()[index];
      tensors[parameter.name] = Merged(source, index).to(StoredType(parameter, target));
      bytes += tensors[parameter.name].nbytes();
      weight_map[parameter.name] = name;
    }
    WriteSafetensors(folder / name, tensors, {{"format", "pt"}});
  }
  if (one_file) return;
  if (files.size() > 1) {
    const nlohmann::json index = {{"metadata", {{"total_size", bytes}}},
                                  {"weight_map", weight_map}};
    OrThrow(WriteFileAtomically(folder / absl::StrCat(kModelStem, ".safetensors.index.json"),
                                index.dump(2) + "\n"));
  }
  const ModelShape& shape = model_->shape();
  OrThrow(WriteFileAtomically(folder / "config.json", FamilyOf(shape).ToConfig(shape)));
}

void Exporter::WriteAttention(const TensorMap& attention, const ExportTarget& target) const {
  if (attention.empty()) return;
  nlohmann::json settings = nlohmann::json::object();
  for (const JobKey& key : JobKey::AllLeaves()) {
    if (key.field()->containing_type() != v1::SparsitySpec::descriptor()) continue;
    for (const std::string& value : key.Values(state_.job().sparsity())) {
      settings[key.field()->name()] = value;
    }
  }
  const ModelShape& shape = model_->shape();
  WriteSafetensors(target.folder / Joined({NoiseWords(expert_), "dsv_attention.safetensors"}),
                   attention,
                   {{"blocks", absl::StrCat(shape.blocks)},
                    {"heads", absl::StrCat(shape.heads)},
                    {"head_dim", absl::StrCat(shape.head_dim)},
                    {"max_tokens", absl::StrCat(state_.data().max_tokens())},
                    {"dense_above", nlohmann::json(state_.calibration().dense_above()).dump()},
                    {"sparsity", settings.dump()}});
}

at::Tensor Exporter::Merged(const WeightSource& source, size_t index) const {
  const model::Parameters& parameters = model_->parameters();
  const auto read = [&](size_t which) {
    const Parameter& parameter = parameters[which];
    return source(parameter, 0, parameter.elements()).view(parameter.shape).to(at::kFloat);
  };
  // A layer declares its weight, its bias, and then any adapter.
  const bool adapted = parameters[index].shape.size() == 2 && index + 3 < parameters.size() &&
                       parameters[index + 2].name.ends_with(model::kLoraA);
  if (!adapted) return read(index);
  return at::addmm(read(index), read(index + 3), read(index + 2), 1, lora_.scale);
}

}  // namespace dsv::trainer
