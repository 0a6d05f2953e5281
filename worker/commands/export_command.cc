#include <ATen/ATen.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/files.h"
#include "models/wan/config.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/commands/commands.h"
#include "worker/engine/rank_model.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;
using model::Parameter;
using model::ParameterKind;

constexpr char kModelStem[] = "diffusion_pytorch_model";

// The name in Wan's own code, which is what ComfyUI reads and diffusers converts.
std::string OriginalLoraKey(const std::string& name) {
  return "diffusion_model." + absl::StrReplaceAll(name, {{"attn1.", "self_attn."},
                                                         {"attn2.", "cross_attn."},
                                                         {"to_out.0.", "o."},
                                                         {"to_", ""},
                                                         {"ffn.net.0.proj.", "ffn.0."},
                                                         {"ffn.net.2.", "ffn.2."}});
}

class Exporter {
 public:
  Exporter(const Checkpoint& checkpoint, const ExportFlags& flags)
      : lora_(LoraOf(checkpoint.state().job())),
        model_(checkpoint.shape(), lora_),
        dtype_(flags.dtype == "bf16" ? at::kBFloat16 : at::kFloat),
        max_file_bytes_(flags.max_file_bytes) {
    // Adapters alone can be exported even if their base model has moved.
    const std::string slot = checkpoint.ChooseSlot(flags.source.weights);
    source_ = flags.merge_lora
                  ? checkpoint.Weights(slot, checkpoint.state().job(), model_.parameters())
                  : checkpoint.Slot(slot);
    for (const Parameter& parameter : model_.parameters()) {
      if (parameter.kind == ParameterKind::kAdapter) adapters_[parameter.name] = &parameter;
    }
  }

  void WriteLora(const fs::path& folder) const {
    TensorMap tensors;
    for (const auto& [name, parameter] : adapters_) {
      // Readers take a missing alpha as a scale of 1.
      const double scale = name.ends_with("lora_B.weight") ? lora_.scale : 1;
      tensors[OriginalLoraKey(name)] = (Read(*parameter) * scale).to(dtype_);
    }
    WriteSafetensors(folder / "pytorch_lora_weights.safetensors", tensors, kTorchFormat);
  }

  void WriteModel(const fs::path& folder) const {
    const std::vector<std::vector<const Parameter*>> files = SplitIntoFiles();
    nlohmann::json weight_map;
    size_t bytes = 0;
    for (size_t i = 0; i < files.size(); ++i) {
      const std::string name = absl::StrCat(
          kModelStem,
          files.size() == 1 ? "" : absl::StrFormat("-%05d-of-%05d", i + 1, files.size()),
          ".safetensors");
      TensorMap tensors;
      for (const Parameter* parameter : files[i]) {
        tensors[parameter->name] = Merged(*parameter).to(StoredType(*parameter));
        bytes += tensors[parameter->name].nbytes();
        weight_map[parameter->name] = name;
      }
      WriteSafetensors(folder / name, tensors, kTorchFormat);
    }
    if (files.size() > 1) {
      const nlohmann::json index = {{"metadata", {{"total_size", bytes}}},
                                    {"weight_map", weight_map}};
      OrThrow(WriteFileAtomically(folder / absl::StrCat(kModelStem, ".safetensors.index.json"),
                                  index.dump(2) + "\n"));
    }
    OrThrow(WriteFileAtomically(folder / "config.json", ModelConfigJson(model_.shape())));
  }

 private:
  static inline const Metadata kTorchFormat = {{"format", "pt"}};

  at::ScalarType StoredType(const Parameter& parameter) const {
    return parameter.kind == ParameterKind::kPrecise ? at::kFloat : dtype_;
  }

  at::Tensor Read(const Parameter& parameter) const {
    return source_(parameter, 0, parameter.elements()).view(parameter.shape).to(at::kFloat);
  }

  // With its adapter's update, if it has one.
  at::Tensor Merged(const Parameter& parameter) const {
    const auto half = [&](const char* which) {
      return adapters_.find(absl::StrReplaceAll(parameter.name, {{".weight", which}}));
    };
    const auto a = half(".lora_A.weight");
    if (a == adapters_.end()) return Read(parameter);
    return at::addmm(Read(parameter), Read(*half(".lora_B.weight")->second), Read(*a->second), 1,
                     lora_.scale);
  }

  std::vector<std::vector<const Parameter*>> SplitIntoFiles() const {
    std::vector<std::vector<const Parameter*>> files;
    int64_t room = 0;
    for (const Parameter& parameter : model_.parameters()) {
      if (parameter.kind == ParameterKind::kAdapter) continue;
      const int64_t bytes = parameter.elements() * c10::elementSize(StoredType(parameter));
      if (bytes > room) {
        files.emplace_back();
        room = max_file_bytes_;
      }
      files.back().push_back(&parameter);
      room -= bytes;
    }
    return files;
  }

  model::LoraOptions lora_;
  model::Wan model_;
  WeightSource source_;
  at::ScalarType dtype_;
  int64_t max_file_bytes_;
  std::map<std::string, const Parameter*> adapters_;
};

}  // namespace

void Export(const ExportFlags& flags) {
  const fs::path out = (fs::absolute(flags.out) / "").lexically_normal().parent_path();
  if (fs::exists(out) && !(fs::is_directory(out) && fs::is_empty(out))) {
    throw JobError(
        absl::StrCat("--out is ", flags.out, ", which exists; allowed: a new or empty folder"));
  }
  const Checkpoint checkpoint(flags.source.checkpoint, attention::ProcessGroup());
  const bool lora = checkpoint.state().job().lora().rank() > 0;
  if (flags.merge_lora && !lora) throw JobError("--merge-lora is set, but the job has no LoRA");
  const Exporter exporter(checkpoint, flags);

  const fs::path partial = absl::StrCat(out.string(), ".partial-", getpid());
  OrThrow(CreateFolders(partial));
  try {
    if (lora && !flags.merge_lora) {
      exporter.WriteLora(partial);
    } else {
      exporter.WriteModel(partial);
    }
    OrThrow(RenameDurably(partial, out));
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    throw;
  }
}

}  // namespace dsv::trainer
