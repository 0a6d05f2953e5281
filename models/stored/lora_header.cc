#include "models/stored/lora_header.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/system/status_macros.h"
#include "models/stored/safetensors_header.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;
using Layer = LoraHeader::Layer;

constexpr size_t kMaxKeyBytes = 512;
constexpr char kAllowed[] = "; allowed: a plain LoRA, with or without `diff` tensors";

constexpr const char* kPrefixes[] = {
    "base_model_", "model_", "module_",  "diffusion_model_", "pipe_",        "dit_",
    "lora_",       "unet_",  "lycoris_", "transformer_2_",   "transformer_", "denoising_model_"};

// Lower-case suffixes of a LoRA's keys. PEFT may put an adapter's name between these and ".weight".
constexpr std::pair<const char*, std::string Layer::*> kHalves[] = {
    {".lora_a.", &Layer::a},
    {".lora_b.", &Layer::b},
    {".lora_down.", &Layer::a},
    {".lora_up.", &Layer::b},
    {".lora.down.", &Layer::a},
    {".lora.up.", &Layer::b},
    {"_lora.down.", &Layer::a},
    {"_lora.up.", &Layer::b},
    {".lora_linear_layer.down.", &Layer::a},
    {".lora_linear_layer.up.", &Layer::b}};

constexpr std::pair<const char*, std::string Layer::*> kEndings[] = {
    {".alpha", &Layer::alpha},
    {".lora_alpha", &Layer::alpha},
    {".diff", &Layer::weight_difference},
    {".diff_b", &Layer::bias_difference},
    {".w_norm", &Layer::weight_difference},
    {".b_norm", &Layer::bias_difference}};

// Substrings of keys that reveal another kind of adapter, each with the name of that kind.
constexpr std::pair<const char*, const char*> kOtherAdapters[] = {
    {".lokr_", "LoKr"},
    {".hada_", "LoHa"},
    {".dora_", "DoRA"},
    {".lora_magnitude_vector", "DoRA"},
    {".magnitude", "DoRA"},
    {".oft_", "OFT"},
    {".boft_", "BOFT"},
    {".ia3_", "IA3"},
    {".on_input", "IA3"},
    {".a1.weight", "GLoRA"},
    {".lora_mid.", "LoCon with Tucker decomposition"},
    {".lora_E", "AdaLoRA"},
    {".vera_", "VeRA"}};

absl::StatusOr<fs::path> FindFile(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return path;
  for (const char* name : {"adapter_model.safetensors", "pytorch_lora_weights.safetensors",
                           "comfyui_lora.safetensors"}) {
    if (fs::exists(path / name, error)) return path / name;
  }
  std::vector<fs::path> files;
  for (fs::directory_iterator entry(path, error), end; entry != end; entry.increment(error)) {
    if (entry->path().extension() == ".safetensors") files.push_back(entry->path());
  }
  if (files.size() == 1) return files[0];
  return Invalid(path.string(),
                 files.empty()
                     ? " is a folder with no .safetensors file; pickled weights are never loaded"
                     : " is a folder with several .safetensors files; name the one to use");
}

// Returns the name of a key's layer, and the member of Layer that the key fills. The member is null
// if the key is not part of a LoRA.
std::pair<std::string, std::string Layer::*> SplitKey(const std::string& key) {
  const std::string lower = absl::AsciiStrToLower(key) + ".";
  for (const auto& [marker, half] : kHalves) {
    if (const size_t at = lower.find(marker); at != std::string::npos) {
      if (!key.ends_with(".bias")) return {key.substr(0, at), half};
      return {key.substr(0, at), half == &Layer::b ? &Layer::b_bias : nullptr};
    }
  }
  absl::string_view name = key;
  if (absl::ConsumeSuffix(&name, ".diff_m")) {
    return {absl::StrCat(name, ".modulation"), &Layer::weight_difference};
  }
  for (const auto& [ending, tensor] : kEndings) {
    if (absl::ConsumeSuffix(&name, ending)) return {std::string(name), tensor};
  }
  return {key, nullptr};
}

absl::Status CheckIsLora(const fs::path& file, const SafetensorsHeader& stored) {
  bool has_lora = false;
  for (const auto& [key, entry] : stored.entries) {
    if (key.size() > kMaxKeyBytes) {
      return Invalid(file.string(), " has a tensor whose name takes ", key.size(),
                     " bytes; allowed: ", kMaxKeyBytes);
    }
    for (const auto& [marker, kind] : kOtherAdapters) {
      if (!absl::StrContains(key, marker)) continue;
      return Invalid(file.string(), " is an adapter of the kind ", kind, ", since it holds ", key,
                     kAllowed, ". Merge it into the model, or convert it first");
    }
    has_lora |= SplitKey(key).second != nullptr;
  }
  if (has_lora) return absl::OkStatus();
  return Invalid(file.string(), " holds no LoRA", kAllowed,
                 ". A whole model belongs in model.pretrained");
}

}  // namespace

absl::StatusOr<LoraHeader> ReadLoraHeader(const fs::path& path) {
  LoraHeader header;
  DSV_ASSIGN_OR_RETURN(header.file, FindFile(path));
  const fs::path& file = header.file;
  DSV_ASSIGN_OR_RETURN(SafetensorsHeader stored, ReadSafetensorsHeader(file));
  DSV_RETURN_IF_ERROR(CheckIsLora(file, stored));
  header.metadata = std::move(stored.metadata);
  for (const auto& [key, entry] : stored.entries) {
    const auto [name, tensor] = SplitKey(key);
    if (tensor == nullptr) {
      return Invalid(file.string(), " holds ", key, ", which is no part of a LoRA", kAllowed);
    }
    Layer& layer = header.layers[CanonicalLayerName(name)];
    if (!(layer.*tensor).empty()) {
      return Invalid(file.string(), " holds both ", layer.*tensor, " and ", key,
                     "; allowed: one LoRA, for one transformer");
    }
    layer.name = name;
    layer.*tensor = key;
    if (tensor == &Layer::a && !entry.shape.empty()) {
      header.rank = std::max(header.rank, entry.shape[0]);
    }
  }
  for (const auto& [name, layer] : header.layers) {
    const bool has_part = !(layer.a + layer.b + layer.b_bias).empty();
    if (has_part && (layer.a.empty() || layer.b.empty())) {
      return Invalid(file.string(), " holds only half of the LoRA for " + layer.name);
    }
  }
  return header;
}

std::string CanonicalLayerName(absl::string_view name) {
  // torch.compile, FSDP and activation checkpointing each put a wrapper's name into the path.
  const std::string flat = absl::StrReplaceAll(
      absl::StrJoin(absl::StrSplit(name, absl::ByAnyChar("._"), absl::SkipEmpty()), "_"),
      {{"orig_mod_", ""}, {"fsdp_wrapped_module_", ""}, {"checkpoint_wrapped_module_", ""}});
  absl::string_view rest = flat;
  const auto consume = [&](const char* prefix) { return absl::ConsumePrefix(&rest, prefix); };
  while (std::ranges::any_of(kPrefixes, consume)) {
  }
  return std::string(rest);
}

}  // namespace dsv
