#include "worker/checkpoint/lora_file.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/data/json_fields.h"
#include "models/stored/pretrained.h"
#include "worker/checkpoint/lora_alpha.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

using model::Parameter;

LoraHeader ReadHeader(const std::string& key, const std::filesystem::path& path) {
  try {
    return OrThrow(ReadLoraHeader(path));
  } catch (const JobError& error) {
    throw JobError(absl::StrCat(key, ": ", error.what()), error.transient());
  }
}

// Takes one parameter's rows from a stored tensor, which may fuse several parameters.
at::Tensor FromStoredRows(const at::Tensor& stored, const StoredName& name) {
  if (name.parts == 1) return stored;
  return stored.unflatten(0, {name.parts, -1})
      .index_select(0, at::tensor(name.taken))
      .flatten(0, 1);
}

}  // namespace

LoraFile::LoraFile(std::string key, const std::filesystem::path& path, const model::Model& model,
                   bool drop_unknown)
    : key_(std::move(key)), model_(model), header_(ReadHeader(key_, path)), file_(header_.file) {
  const std::set<std::string> unknown = MatchLayers();
  if (matches_.empty()) {
    Refuse(absl::StrCat("is for another model: this one has none of its ", header_.layers.size(),
                        " layers, such as ", header_.layers.begin()->second.name));
  }
  if (!unknown.empty()) {
    const std::string found = absl::StrCat("changes ", unknown.size(), " layers that the model ",
                                           "lacks, such as ", *unknown.begin());
    if (!drop_unknown) {
      Refuse(found +
             ", so it was made for another model; set lora.drop_unknown_layers to true to apply "
             "the rest");
    }
    Warn(found + "; they are dropped");
  }
  try {
    FindScales();
  } catch (const JsonError& error) {
    Refuse(absl::StrCat("has an unusable configuration: ", error.what()));
  }
}

std::set<std::string> LoraFile::MatchLayers() {
  std::set<std::string> used;
  for (const Parameter& parameter : model_.parameters()) {
    if (parameter.kind == model::ParameterKind::kAdapter) continue;
    std::vector<StoredName> names = FamilyOf(model_.shape()).OtherNames(parameter.name);
    names.push_back({parameter.name});
    for (const StoredName& stored : names) {
      const auto found = header_.layers.find(CanonicalLayerName(LayerOf(stored.name)));
      if (found == header_.layers.end()) continue;
      const LoraHeader::Layer& layer = found->second;
      Match match{&parameter, stored, &layer, layer.a, layer.b, layer.weight_difference};
      if (parameter.name.ends_with(".bias")) {
        match = {&parameter, stored, &layer, "", "", layer.bias_difference, layer.b_bias};
      }
      const std::string any = std::max({match.a, match.difference, match.b_bias});
      if (any.empty()) continue;
      if (HasRightShapes(match)) {
        used.insert({match.a, match.difference, match.b_bias});
        matches_.push_back(match);
      } else if (parameter.block != Parameter::kWholePass) {
        // Only a mismatch inside a block proves that the LoRA is for another model. Elsewhere even
        // related models differ: an image-to-video model has more input channels.
        Refuse(c10::str("is for another model: ", any, " is ",
                        at::IntArrayRef(file_.Find(any).shape), ", but ", parameter.name, " is ",
                        at::IntArrayRef(parameter.shape)));
      }
      break;
    }
  }
  std::set<std::string> unknown;
  for (const auto& [name, layer] : header_.layers) {
    for (const std::string& key :
         {layer.a, layer.b_bias, layer.weight_difference, layer.bias_difference}) {
      if (!key.empty() && !used.contains(key)) unknown.insert(layer.name);
    }
  }
  return unknown;
}

bool LoraFile::HasRightShapes(const Match& match) const {
  const int64_t inputs = match.parameter->elements() / match.parameter->shape[0];
  const int64_t outputs =
      match.parameter->shape[0] * match.stored.parts / std::ssize(match.stored.taken);
  for (const std::string& key : {match.difference, match.b_bias}) {
    if (!key.empty() && file_.Find(key).elements != outputs * inputs) return false;
  }
  if (match.a.empty()) return true;
  const SafetensorsFile::Entry& a = file_.Find(match.a);
  const SafetensorsFile::Entry& b = file_.Find(match.b);
  return a.shape.size() >= 2 && b.shape.size() >= 2 && a.shape[0] > 0 &&
         a.elements == a.shape[0] * inputs && b.shape[0] == outputs &&
         b.elements == outputs * a.shape[0];
}

void LoraFile::FindScales() {
  const DeclaredAlpha declared(header_);
  for (const std::string& warning : declared.warnings()) Warn(warning);
  bool contradicted = false;
  for (Match& match : matches_) {
    const LoraHeader::Layer& layer = *match.layer;
    if (match.a.empty() && match.b_bias.empty()) continue;
    const std::vector<int64_t>& shape = file_.Find(layer.a).shape;
    const int64_t rank = shape.empty() ? 1 : shape[0];
    const std::optional<double> scale =
        declared.Scale({layer.name, LayerOf(match.parameter->name)}, rank);
    match.scale = scale.value_or(1);
    if (layer.alpha.empty()) continue;
    if (file_.Find(layer.alpha).elements != 1)
      Refuse("holds " + layer.alpha + ", which is not one number");
    match.scale = file_.Read(layer.alpha).to(at::kDouble).item<double>() / rank;
    // An alpha tensor may have been rounded to bf16.
    contradicted |= scale && std::abs(*scale - match.scale) > 0.01 * std::abs(*scale);
  }
  if (contradicted)
    Warn("has one alpha in its metadata and another in its tensors; the tensors' is applied");
}

void LoraFile::CheckExpert(const std::string& expert, bool deliberate) {
  const auto entry = header_.metadata.find("expert");
  std::string stated = entry == header_.metadata.end() ? "" : entry->second;
  if (absl::StrContains(header_.layers.begin()->second.name, "transformer_2")) stated = "low";
  if (stated != "high" && stated != "low") stated.clear();
  const std::string named = stated.empty() ? ExpertNamedBy(header_.file) : stated;
  if (named.empty() || named == expert) return;
  const std::string found =
      absl::StrCat("is for the ", named, "-noise expert, by its ",
                   stated.empty() ? "name" : "metadata", ", but the job applies it ",
                   expert.empty() ? "at every noise level" : "to the " + expert + "-noise expert");
  if (stated.empty() || expert.empty() || deliberate) return Warn(found);
  Refuse(found + "; swap the two experts' files, or change model.experts");
}

void LoraFile::NoteFrozenChanges() {
  std::set<std::string> parameters, frozen;
  for (const Parameter& parameter : model_.parameters()) parameters.insert(parameter.name);
  for (const Match& match : matches_) {
    const bool learns = parameters.contains(LayerOf(match.parameter->name) + model::kLoraA);
    if (!learns || !match.difference.empty() || !match.b_bias.empty()) {
      frozen.insert(match.parameter->name);
    }
  }
  if (frozen.empty()) return;
  Warn(absl::StrCat("changes ", frozen.size(), " tensors that the job does not train, such as ",
                    *frozen.begin(),
                    ". Those changes are applied, stay frozen, and are exported. For diffusers, "
                    "`dsv export` may then need --merge-lora"));
}

WeightChanges LoraFile::Read(at::ScalarType dtype) const {
  const auto read = [&](const std::string& key) {
    const at::Tensor stored = file_.Read(key);
    at::Tensor values = stored.to(dtype);
    if (!stored.is_floating_point() || !values.isfinite().all().item<bool>()) {
      Refuse("holds " + key + ", whose values are not all finite real numbers");
    }
    return values;
  };
  WeightChanges changes;
  for (const Match& match : matches_) {
    const Parameter& parameter = *match.parameter;
    for (const auto& [key, scale] :
         {std::pair(match.difference, 1.0), std::pair(match.b_bias, match.scale)}) {
      if (key.empty()) continue;
      const at::Tensor values =
          FromStoredRows(read(key).flatten(), match.stored).view(parameter.shape) * scale;
      at::Tensor& sum = changes[kChangeDifference + parameter.name];
      sum = sum.defined() ? sum + values : values;
    }
    if (match.a.empty()) continue;
    const at::Tensor b = FromStoredRows(read(match.b).flatten(1), match.stored) * match.scale;
    if (!b.isfinite().all().item<bool>()) Refuse("has an alpha that is not finite");
    // Drop the all-zero columns of B, which are padding or belong to another fused layer.
    const at::Tensor used = b.any(0).nonzero().flatten();
    if (used.numel() == 0) continue;
    changes[kChangeA + parameter.name] = read(match.a).flatten(1).index_select(0, used);
    changes[kChangeB + parameter.name] = b.index_select(1, used);
  }
  return changes;
}

void LoraFile::Warn(const std::string& warning) {
  warnings_.push_back(absl::StrCat(key_, ": ", header_.file.string(), " ", warning));
}

void LoraFile::Refuse(const std::string& reason) const {
  throw JobError(absl::StrCat(key_, ": ", header_.file.string(), " ", reason));
}

}  // namespace dsv::trainer
