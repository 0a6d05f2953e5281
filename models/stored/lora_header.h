// Finds which layers a LoRA file changes, in any of the naming schemes that training tools use. It
// reads only the file's header.

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace dsv {

struct LoraHeader {
  // Each member but `name` is the key of a tensor, or is empty if the file has none.
  struct Layer {
    std::string name;  // As the file spells it.
    std::string a, b, alpha;
    std::string b_bias;  // PEFT's `lora_bias`, which is scaled as B is.
    // Full differences that are added to the weight and the bias without scaling. A LoRA that was
    // extracted by comparing two models has them.
    std::string weight_difference, bias_difference;
  };

  std::filesystem::path file;
  std::map<std::string, Layer> layers;  // By CanonicalLayerName.
  std::map<std::string, std::string> metadata;
  int64_t rank = 0;  // The highest of any layer. It is 0 if the file holds only differences.
};

// `path` is a safetensors file, or a folder that holds one LoRA, as PEFT and diffusers save them.
// Any other kind of file or adapter is INVALID_ARGUMENT, with a message that says what it is.
absl::StatusOr<LoraHeader> ReadLoraHeader(const std::filesystem::path& path);

// Removes what differs between trainers' spellings of one layer: their prefixes, and whether they
// write dots or underscores.
std::string CanonicalLayerName(absl::string_view name);

}  // namespace dsv
