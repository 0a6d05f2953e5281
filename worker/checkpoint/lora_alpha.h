// The alpha that a LoRA file declares in its metadata, or that PEFT saved beside it.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "models/stored/lora_header.h"

namespace dsv::trainer {

class DeclaredAlpha {
 public:
  // Throws JsonError if the declarations are malformed or disagree.
  explicit DeclaredAlpha(const LoraHeader& header);

  // Returns the factor on a layer's B A, if the file declares one. `names` are the layer's names in
  // the file and in diffusers.
  std::optional<double> Scale(const std::vector<std::string>& names, int64_t rank) const;

  // Each says that an entry of the metadata is not applied, and why.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  void ReadEntry(const LoraHeader& header, const std::string& key, const std::string& value);
  void ReadPeftConfig(const std::string& source, const std::string& text);
  void Declare(const std::string& source, double alpha);

  std::optional<double> alpha_;
  std::string source_;
  bool rank_stabilized_ = false;
  std::vector<std::pair<std::string, double>> patterns_;  // The first that matches holds.
  std::vector<std::string> warnings_;
};

}  // namespace dsv::trainer
