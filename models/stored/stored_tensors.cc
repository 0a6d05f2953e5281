#include "models/stored/stored_tensors.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/data/json_fields.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "models/stored/safetensors_header.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

// The first prefix marks a whole ComfyUI checkpoint, whose other tensors belong to the encoders.
constexpr const char* kPrefixes[] = {"model.diffusion_model.", "diffusion_model.", "model.model.",
                                     "transformer.", "model."};
// What follows a layer's name in the keys of ComfyUI's two FP8 formats.
constexpr const char* kScales[] = {"scale_weight", "weight_scale"};
constexpr const char* kUnused[] = {"scaled_fp8",   ".scale_input", ".input_scale",
                                   ".comfy_quant", "rope.freqs",   ".attn2.norm_added_q.weight"};

// These bound the coordinator's memory, however many files a model is split into.
constexpr size_t kMaxTensors = 100'000;
constexpr size_t kMaxKeyBytes = 512;

absl::StatusOr<std::vector<fs::path>> ReadIndex(const fs::path& index) {
  try {
    const nlohmann::json document = ReadJsonFile(index, kMaxModelJsonBytes);
    const JsonField map = JsonField(document)["weight_map"];
    std::set<fs::path> files;
    for (const std::string& name : map.Keys()) {
      files.insert(index.parent_path() / map[name].RelativePath());
    }
    return std::vector(files.begin(), files.end());
  } catch (const JsonError& error) {
    return Invalid(index.string(), ": ", error.what());
  }
}

absl::StatusOr<std::vector<fs::path>> FindFiles(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return std::vector{path};
  const std::string stem = path / "diffusion_pytorch_model";
  for (const char* variant : {"", ".fp32", ".bf16", ".fp16"}) {
    // Versions of diffusers differ in where the index file's name has the variant, such as ".bf16".
    for (const std::string& index : {absl::StrCat(stem, ".safetensors.index", variant, ".json"),
                                     absl::StrCat(stem, ".safetensors", variant, ".index.json")}) {
      if (PathExists(index)) return ReadIndex(index);
    }
    if (const fs::path whole = absl::StrCat(stem, variant, ".safetensors"); PathExists(whole)) {
      return std::vector{whole};
    }
  }
  std::vector<fs::path> files;
  std::set<std::string> models;
  bool pickled = false;
  for (fs::directory_iterator entry(path, error), end; entry != end; entry.increment(error)) {
    const fs::path extension = entry->path().extension();
    if (extension == ".safetensors") files.push_back(entry->path());
    if (PathExists(entry->path() / "config.json")) models.insert(entry->path().filename());
    pickled |= extension == ".bin" || extension == ".pt" || extension == ".pth";
  }
  if (files.size() == 1) return files;
  if (files.empty() && !models.empty()) {
    return Invalid(path.string(), " holds no weights itself; name one of its folders: ",
                   absl::StrJoin(models, ", "));
  }
  return Invalid(path.string(),
                 " holds no diffusion_pytorch_model.safetensors, and no index of its parts",
                 files.size() > 1 ? "; name the file to use"
                 : pickled        ? "; pickled weights (.bin, .pt) are never loaded"
                                  : "");
}

}  // namespace

absl::StatusOr<StoredTensors> StoredTensors::Open(const fs::path& path) {
  StoredTensors stored;
  DSV_ASSIGN_OR_RETURN(stored.files_, FindFiles(path));
  std::vector<Tensor> all;
  for (size_t file = 0; file < stored.files_.size(); ++file) {
    DSV_ASSIGN_OR_RETURN(const SafetensorsHeader header,
                         ReadSafetensorsHeader(stored.files_[file]));
    for (const auto& [key, entry] : header.entries) {
      if (all.size() == kMaxTensors || key.size() > kMaxKeyBytes) {
        return Invalid(path.string(), " is too large to be a model; allowed: ", kMaxTensors,
                       " tensors, with names of ", kMaxKeyBytes, " bytes");
      }
      all.push_back({file, key, entry.dtype, entry.shape});
    }
  }
  const auto* prefix = std::ranges::find_if(kPrefixes, [&](const char* each) {
    return std::ranges::any_of(all, [&](const Tensor& one) { return one.key.starts_with(each); });
  });
  for (const Tensor& tensor : all) {
    absl::string_view name = tensor.key;
    const bool prefixed = prefix != std::end(kPrefixes) && absl::ConsumePrefix(&name, *prefix);
    if (!prefixed && prefix == std::begin(kPrefixes)) continue;
    if (!stored.tensors_.emplace(name, tensor).second) {
      return Invalid(path.string(), " holds ", name, " twice");
    }
  }
  return stored;
}

std::vector<std::string> StoredTensors::WeightNames() const {
  std::vector<std::string> names;
  for (const auto& entry : tensors_) {
    const auto ends = [&](const char* end) { return absl::EndsWith(entry.first, end); };
    if (std::ranges::none_of(kScales, ends) && std::ranges::none_of(kUnused, ends)) {
      names.push_back(entry.first);
    }
  }
  return names;
}

const StoredTensors::Tensor* StoredTensors::Get(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

std::optional<StoredTensors::Match> StoredTensors::Find(const Family& family,
                                                        const std::string& name) const {
  std::vector<StoredName> names = family.OtherNames(name);
  names.insert(names.begin(), {name});
  for (const StoredName& stored : names) {
    const Tensor* tensor = Get(stored.name);
    if (tensor == nullptr || tensor->shape.empty() || tensor->shape[0] % stored.parts != 0)
      continue;
    Match match{.name = stored, .tensor = tensor, .shape = tensor->shape};
    match.shape[0] = tensor->shape[0] / stored.parts * std::ssize(stored.taken);
    if (absl::string_view layer = stored.name; absl::ConsumeSuffix(&layer, "weight")) {
      for (const char* scale : kScales) {
        if (match.scale == nullptr) match.scale = Get(absl::StrCat(layer, scale));
      }
    }
    return match;
  }
  return std::nullopt;
}

}  // namespace dsv
