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

  // Returns the scale of a layer's product B A, if the file declares one. `names` holds the layer's
  // name in the file and its name in diffusers.
  std::optional<double> Scale(const std::vector<std::string>& names, int64_t rank) const;

  // Each warning names a metadata entry that is ignored, and says why.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  void ReadEntry(const LoraHeader& header, const std::string& key, const std::string& value);
  void ReadPeftConfig(const std::string& source, const std::string& text);
  void Declare(const std::string& source, double alpha);

  std::optional<double> alpha_;
  std::string source_;
  bool rank_stabilized_ = false;
  std::vector<std::pair<std::string, double>> patterns_;  // The first match wins.
  std::vector<std::string> warnings_;
};

}  // namespace dsv::trainer
