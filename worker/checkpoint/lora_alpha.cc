#include "worker/checkpoint/lora_alpha.h"

#include <algorithm>
#include <cmath>
#include <regex>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/data/json_fields.h"
#include "common/system/files.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

// A metadata key declares alpha if its last part, in lower case, is one of these.
constexpr const char* kAlphaKeys[] = {"alpha",        "lora_alpha",    "network_alpha",
                                      "linear_alpha", "adapter_alpha", "lora_network_alpha"};
constexpr size_t kMaxPatternBytes = 512;
constexpr size_t kMaxConfigBytes = 1 << 20;

// PEFT matches a pattern as a regular expression against the end of a layer's name.
bool Matches(const std::string& pattern, const std::string& name) {
  if (pattern.find_first_of("^$*+?|()[]{}\\") == std::string::npos) {
    return ("." + name).ends_with("." + pattern);
  }
  try {
    return std::regex_match(name, std::regex("(.*\\.)?(" + pattern + ")"));
  } catch (const std::regex_error&) {
    throw JsonError("alpha_pattern holds " + pattern + "; allowed: a regular expression");
  }
}

}  // namespace

DeclaredAlpha::DeclaredAlpha(const LoraHeader& header) {
  for (const auto& [key, value] : header.metadata) ReadEntry(header, key, value);
  const std::filesystem::path beside = header.file.parent_path() / "adapter_config.json";
  if (header.file.filename() == "adapter_model.safetensors" && std::filesystem::exists(beside)) {
    ReadPeftConfig(beside.filename(), OrThrow(ReadFile(beside, kMaxConfigBytes)));
  }
}

void DeclaredAlpha::ReadEntry(const LoraHeader& header, const std::string& key,
                              const std::string& value) {
  const std::string name = absl::AsciiStrToLower(key.substr(key.find_last_of("./") + 1));
  if (name == "lora_adapter_metadata" || name == "lora_config" || name == "adapter_config" ||
      name == "peft_config") {
    return ReadPeftConfig(key, value);
  }
  if (name == "use_rslora" || name == "rs_lora") {
    rank_stabilized_ |= absl::EqualsIgnoreCase(value, "true") || value == "1";
  }
  if (!absl::StrContains(name, "alpha") || value.empty() || value == "None" || value == "null") {
    return;
  }
  double alpha = 0;
  const bool number = absl::SimpleAtod(value, &alpha) && std::isfinite(alpha);
  if (std::ranges::count(kAlphaKeys, name) > 0) {
    if (number) return Declare(key, alpha);
    throw JsonError(absl::StrCat(key, " is ", value.substr(0, 80), "; allowed: a number"));
  }
  if (!number) return;
  if (name == "ss_network_alpha") {
    // kohya's trainers write layer names with underscores, so a name with dots has been converted.
    // The converters fold alpha into the weights but leave the old alpha in the metadata.
    const LoraHeader::Layer& layer = header.layers.begin()->second;
    if (!layer.alpha.empty()) return;
    if (!absl::StrContains(layer.name, '.')) return Declare(key, alpha);
    if (alpha == header.rank) return;
    warnings_.push_back(absl::StrCat("has ", key, " ", value, " in its metadata. That is not ",
                                     "applied, because the file has been converted from kohya's ",
                                     "format, which folds alpha into the weights"));
  } else if (!name.starts_with("ss_")) {
    warnings_.push_back(absl::StrCat("has ", key, " ", value, " in its metadata. That is not a ",
                                     "known name for a LoRA's alpha, so it is not applied"));
  }
}

void DeclaredAlpha::ReadPeftConfig(const std::string& source, const std::string& text) {
  if (text.size() > kMaxConfigBytes) {
    throw JsonError(
        absl::StrCat(source, " has ", text.size(), " bytes; allowed: ", kMaxConfigBytes));
  }
  const nlohmann::json document = ParseJson(text);
  const JsonField config(document);
  // diffusers puts the name of the pipeline's component before each key.
  for (const std::string prefix : {"", "transformer.", "transformer_2."}) {
    if (const JsonField kind = config[prefix + "peft_type"];
        kind.present() && !absl::EndsWithIgnoreCase("." + kind.String(), ".lora")) {
      kind.Refuse("LORA");
    }
    for (const char* key : {"lora_alpha", "alpha"}) {
      if (const JsonField alpha = config[prefix + key]; alpha.present()) {
        Declare(source, alpha.Number());
      }
    }
    const JsonField stabilized = config[prefix + "use_rslora"];
    rank_stabilized_ |= stabilized.present() && stabilized.Boolean();
    const JsonField patterns = config[prefix + "alpha_pattern"];
    if (!patterns.present() || patterns.Keys().empty()) continue;
    // Parse again, since the order of the patterns matters and `document` has sorted them.
    const auto ordered = nlohmann::ordered_json::parse(text)[prefix + "alpha_pattern"];
    for (const auto& item : ordered.items()) {
      if (item.key().size() > kMaxPatternBytes) patterns.Refuse("patterns of up to 512 bytes");
      patterns_.emplace_back(item.key(), patterns[item.key()].Number());
    }
  }
}

void DeclaredAlpha::Declare(const std::string& source, double alpha) {
  if (alpha_ && *alpha_ != alpha) {
    throw JsonError(absl::StrCat(source_, " gives an alpha of ", *alpha_, ", but ", source,
                                 " gives ", alpha, "; remove the one that is wrong"));
  }
  alpha_ = alpha;
  source_ = source;
}

std::optional<double> DeclaredAlpha::Scale(const std::vector<std::string>& names,
                                           int64_t rank) const {
  const auto found = std::ranges::find_if(patterns_, [&](const auto& pattern) {
    return std::ranges::any_of(names,
                               [&](const auto& name) { return Matches(pattern.first, name); });
  });
  const std::optional<double> alpha = found == patterns_.end() ? alpha_ : found->second;
  if (!alpha) return std::nullopt;
  return *alpha / (rank_stabilized_ ? std::sqrt(rank) : rank);
}

}  // namespace dsv::trainer
