#include "worker/checkpoint/lora_file.h"

#include <ATen/ATen.h>

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/data/json_fields.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;
using model::Parameter;

// One layer's tensors in a file.
struct StoredLayer {
  std::string a, b, alpha;  // Their keys.
  bool used = false;
};

constexpr const char* kPrefixes[] = {"base_model.model.", "model.",       "pipe.dit.",
                                     "diffusion_model.",  "transformer.", "lora_unet_",
                                     "lora_transformer_"};
constexpr std::pair<const char*, std::string StoredLayer::*> kSuffixes[] = {
    {".lora_A.weight", &StoredLayer::a},
    {".lora_B.weight", &StoredLayer::b},
    {".lora_A.default.weight", &StoredLayer::a},
    {".lora_B.default.weight", &StoredLayer::b},
    {".lora_down.weight", &StoredLayer::a},
    {".lora_up.weight", &StoredLayer::b},
    {".lora.down.weight", &StoredLayer::a},
    {".lora.up.weight", &StoredLayer::b},
    {".alpha", &StoredLayer::alpha}};

struct AdaptedLayer {
  std::string name;
  const Parameter* a;
  const Parameter* b;
};

std::vector<AdaptedLayer> AdaptedLayersOf(const model::Model& model) {
  std::vector<AdaptedLayer> layers;
  const model::Parameters& parameters = model.parameters();
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (absl::string_view name = parameters[i].name; absl::ConsumeSuffix(&name, model::kLoraA)) {
      layers.push_back({std::string(name), &parameters[i], &parameters[i + 1]});
    }
  }
  return layers;
}

at::Tensor ReadWhole(const WeightSource& source, const Parameter& parameter) {
  return source(parameter, 0, parameter.elements()).view(parameter.shape);
}

// Some trainers write underscores for dots.
std::string Flattened(absl::string_view name) { return absl::StrReplaceAll(name, {{".", "_"}}); }

class LoraReader {
 public:
  explicit LoraReader(const fs::path& file) : file_(file) {
    for (const auto& [key, entry] : file_.entries()) {
      absl::string_view name = key;
      for (const char* prefix : kPrefixes) absl::ConsumePrefix(&name, prefix);
      const auto* suffix = std::ranges::find_if(
          kSuffixes, [&](const auto& each) { return absl::ConsumeSuffix(&name, each.first); });
      if (suffix == std::end(kSuffixes))
        Refuse("holds " + key + ", which is no part of a plain LoRA");
      layers_[Flattened(name)].*suffix->second = key;
    }
    if (layers_.empty()) Refuse("holds no tensors");
    try {
      ReadSharedAlpha();
    } catch (const JsonError& error) {
      Refuse(absl::StrCat("has an unusable configuration: ", error.what()));
    }
  }

  // A and B in fp64, with the file's scale folded into B; absent if the file lacks the layer.
  std::optional<std::pair<at::Tensor, at::Tensor>> Read(const Family& family,
                                                        const AdaptedLayer& layer) {
    std::vector<StoredName> names = family.OtherNames(layer.name);
    names.push_back({layer.name});
    for (const StoredName& name : names) {
      const auto found = layers_.find(Flattened(name.name));
      if (found == layers_.end()) continue;
      StoredLayer& stored = found->second;
      stored.used = true;
      if (stored.a.empty() || stored.b.empty()) Refuse("holds only half of " + name.name);
      at::Tensor a = file_.Read(stored.a).to(at::kDouble);
      at::Tensor b = file_.Read(stored.b).to(at::kDouble);
      if (a.dim() != 2 || b.dim() != 2 || a.size(0) != b.size(1) ||
          a.size(1) != layer.a->shape[1] || b.size(0) != name.parts * layer.b->shape[0]) {
        Refuse(c10::str("is for another model: ", stored.a, " is ", a.sizes(), " and its B ",
                        b.sizes(), ", for a layer of ", layer.a->shape[1], " inputs and ",
                        layer.b->shape[0], " outputs"));
      }
      b = b * Scale(stored, a.size(0));
      if (name.parts == 1) return std::pair(a, b);
      // Of a fused layer's ranks, this one may use only some.
      b = b.chunk(name.parts)[name.taken[0]];
      const at::Tensor used = b.any(0).nonzero().flatten();
      return std::pair(a.index_select(0, used), b.index_select(1, used));
    }
    return std::nullopt;
  }

  void CheckAllUsed() const {
    for (const auto& [name, layer] : layers_) {
      if (layer.used) continue;
      Refuse(absl::StrCat("adapts ", name, ", but the job does not: it is for another model, or ",
                          "lora.layers leaves that layer out"));
    }
  }

  [[noreturn]] void Refuse(const std::string& reason) const {
    throw JobError(absl::StrCat("lora.start_from: ", file_.path().string(), " ", reason));
  }

 private:
  // diffusers keeps PEFT's configuration in the file, and PEFT beside it.
  void ReadSharedAlpha() {
    const auto inside = file_.metadata().find("lora_adapter_metadata");
    const fs::path beside = file_.path().parent_path() / "adapter_config.json";
    nlohmann::json document;
    if (inside != file_.metadata().end()) {
      document = ParseJson(inside->second);
    } else if (file_.path().filename() == "adapter_model.safetensors" && fs::exists(beside)) {
      document = ReadJsonFile(beside);
    } else {
      return;
    }
    const JsonField config(document);
    const std::string prefix = config["transformer.lora_alpha"].present() ? "transformer." : "";
    if (const JsonField each = config[prefix + "alpha_pattern"];
        each.present() && !each.Keys().empty()) {
      each.Refuse("none");
    }
    if (const JsonField alpha = config[prefix + "lora_alpha"]; alpha.present()) {
      shared_alpha_ = alpha.Number();
    }
    const JsonField stabilized = config[prefix + "use_rslora"];
    rank_stabilized_ = stabilized.present() && stabilized.Boolean();
  }

  double Scale(const StoredLayer& stored, int64_t rank) const {
    if (!stored.alpha.empty()) return file_.Read(stored.alpha).item<double>() / rank;
    return shared_alpha_ ? *shared_alpha_ / (rank_stabilized_ ? std::sqrt(rank) : rank) : 1;
  }

  SafetensorsFile file_;
  std::map<std::string, StoredLayer> layers_;
  std::optional<double> shared_alpha_;
  bool rank_stabilized_ = false;
};

}  // namespace

WeightSource ReadLoraFile(const fs::path& file, const model::Model& model,
                          const model::LoraOptions& lora, const WeightSource& fresh) {
  LoraReader reader(file);
  TensorMap values;
  for (const AdaptedLayer& layer : AdaptedLayersOf(model)) {
    const auto halves = reader.Read(FamilyOf(model.shape()), layer);
    if (!halves) continue;
    const int64_t rank = halves->first.size(0);
    if (rank > lora.rank) {
      reader.Refuse(absl::StrCat("has rank ", rank, ", but lora.rank is ", lora.rank));
    }
    const auto& a = values[layer.a->name] = ReadWhole(fresh, *layer.a).to(at::kDouble);
    const auto& b = values[layer.b->name] = ReadWhole(fresh, *layer.b).to(at::kDouble);
    a.narrow(0, 0, rank).copy_(halves->first);
    b.narrow(1, 0, rank).copy_(halves->second / lora.scale);
  }
  reader.CheckAllUsed();
  return [values = std::move(values), fresh](const Parameter& parameter, int64_t begin,
                                             int64_t count) {
    const auto found = values.find(parameter.name);
    if (found == values.end()) return fresh(parameter, begin, count);
    return found->second.flatten().narrow(0, begin, count);
  };
}

TensorMap LoraTensors(const model::Model& model, double scale, const WeightSource& source,
                      const LoraFormat& format) {
  TensorMap tensors;
  const auto append = [&](const std::string& key, const at::Tensor& values, int64_t axis) {
    at::Tensor& all = tensors[key];
    all = all.defined() ? at::cat({all, values}, axis) : values;
  };
  // Fused layers stack their As, and their Bs lie along a diagonal.
  for (const AdaptedLayer& layer : AdaptedLayersOf(model)) {
    const StoredName key = format.key(layer.name);
    const at::Tensor b = ReadWhole(source, *layer.b).to(at::kFloat) * scale;
    const int64_t above = key.taken[0] * b.size(0);
    const int64_t below = (key.parts - 1) * b.size(0) - above;
    append(key.name + model::kLoraA, ReadWhole(source, *layer.a).to(at::kFloat), 0);
    append(key.name + model::kLoraB, at::constant_pad_nd(b, {0, 0, above, below}), 1);
  }
  return tensors;
}

}  // namespace dsv::trainer
