#include "worker/checkpoint/export.h"

#include <ATen/ATen.h>

#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/system/files.h"
#include "common/system/version.h"
#include "worker/engine/rank_model.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;
using model::Parameter;
using model::ParameterKind;

constexpr char kModelStem[] = "diffusion_pytorch_model";

std::string Joined(std::vector<std::string> words) {
  std::erase(words, "");
  return absl::StrJoin(words, "_");
}

std::string NoiseWords(const ExpertSpec& expert) {
  return expert.name.empty() ? "" : expert.name + "_noise";
}

bool IsOneFile(const ExportTarget& target) { return !target.stem.empty() || target.for_comfyui; }

at::ScalarType StoredType(const Parameter& parameter, const ExportTarget& target) {
  return parameter.kind == ParameterKind::kPrecise ? at::kFloat : target.dtype;
}

// Returns, for each output file, the indices of the parameters that go in it.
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
      room = IsOneFile(target) ? std::numeric_limits<int64_t>::max() : target.max_file_bytes;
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

// diffusers reliably applies only the low-rank changes of linear layers. It drops most differences,
// and changes to embedding tables, without an error.
std::string Exporter::FindChangeDiffusersMisses(const WeightChanges& frozen) const {
  std::set<std::string> names;
  for (const Parameter& parameter : model_->parameters()) names.insert(parameter.name);
  for (const auto& parameter : model_->parameters()) {
    const std::string& name = parameter.name;
    // In our models, a linear layer always has a bias, and an embedding table never has one.
    const bool linear = parameter.shape.size() == 2 && names.contains(LayerOf(name) + ".bias");
    if (frozen.contains(kChangeDifference + name)) return name;
    if (!linear && frozen.contains(kChangeA + name)) return name;
  }
  return "";
}

void Exporter::WriteLora(const WeightSource& source, const WeightChanges& frozen,
                         const ExportTarget& target) const {
  const v1::JobSpec& job = state_.job();
  // Users share exported files, so the metadata must not reveal a local path.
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
  if (const auto& triggers = state_.data().triggers(); !triggers.empty()) {
    metadata["trigger"] = metadata["modelspec.trigger_phrase"] = absl::StrJoin(triggers, ", ");
  }
  if (!expert_.name.empty()) metadata["expert"] = expert_.name;
  if (!job.lora().helper().empty()) metadata["helper"] = fs::path(job.lora().helper()).filename();
  WeightChanges changes = ChangesOfAdapters(*model_, lora_.scale, source);
  changes.insert(frozen.begin(), frozen.end());
  std::vector<LoraFormat> formats = FamilyOf(model_->shape()).LoraFormats();
  if (target.for_comfyui || !FindChangeDiffusersMisses(frozen).empty()) {
    // ComfyUI reads the last format. Its file must not get the name that diffusers looks for.
    formats = {{.reader = target.stem.empty() ? "comfyui" : "", .key = formats.back().key}};
  }
  for (const LoraFormat& format : formats) {
    TensorMap tensors = ToLoraTensors(changes, *model_, format);
    for (auto& [key, tensor] : tensors) tensor = tensor.to(target.dtype);
    std::string name = Joined(
        {target.stem, NoiseWords(expert_), format.reader, target.stem.empty() ? "lora" : ""});
    if (target.stem.empty() && name == "lora") name = "pytorch_lora_weights";
    WriteSafetensors(target.folder / (name + ".safetensors"), tensors, metadata);
  }
}

void Exporter::WriteModel(const WeightSource& source, const ExportTarget& target) const {
  const bool one_file = IsOneFile(target);
  const std::string stem = target.stem.empty() ? "comfyui_model" : target.stem;
  const WeightSource merged =
      WithChanges(source, ChangesOfAdapters(*model_, lora_.scale, source), at::kCPU);
  const fs::path folder = one_file || expert_.name.empty()
                              ? target.folder
                              : target.folder / (NoiseWords(expert_) + "_model");
  OrThrow(CreateFolders(folder));
  const std::vector<std::vector<size_t>> files = SplitIntoFiles(model_->parameters(), target);
  nlohmann::json weight_map;
  size_t bytes = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name =
        absl::StrCat(one_file ? Joined({stem, NoiseWords(expert_)}) : kModelStem,
                     files.size() == 1 ? "" : absl::StrFormat("-%05d-of-%05d", i + 1, files.size()),
                     ".safetensors");
    TensorMap tensors;
    for (const size_t index : files[i]) {
      const Parameter& parameter = model_->parameters()[index];
      const StoredName stored = target.for_comfyui
                                    ? FamilyOf(model_->shape()).OtherNames(parameter.name)[0]
                                    : StoredName{parameter.name};
      const at::Tensor values = merged(parameter, 0, parameter.elements())
                                    .view(parameter.shape)
                                    .to(StoredType(parameter, target));
      at::Tensor& fused = tensors[stored.name];
      fused = fused.defined() ? fused + ToStoredRows(values, stored) : ToStoredRows(values, stored);
      bytes += values.nbytes();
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
  const nlohmann::json settings = SettingsOf(state_.job().sparsity());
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

}  // namespace dsv::trainer
