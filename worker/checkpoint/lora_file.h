// Reads a LoRA file for a model. Errors throw JobError.

#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "models/family.h"
#include "models/model.h"
#include "models/stored/lora_header.h"
#include "worker/checkpoint/weight_changes.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

class LoraFile {
 public:
  // Matches the file's layers to those of `model`, which must outlive this. `key` is the job key
  // that names the file. A layer that the model lacks is refused, unless `drop_unknown` is set.
  LoraFile(std::string key, const std::filesystem::path& path, const model::Model& model,
           bool drop_unknown);

  // With high-noise and low-noise experts, throws if the file's metadata names the other expert. It
  // only warns if just the file name does, or if `deliberate`. `expert` is an ExpertSpec's name.
  void CheckExpert(const std::string& expert, bool deliberate);
  // Warns if the file changes parameters that the model has no adapter for.
  void NoteFrozenChanges();
  const std::vector<std::string>& warnings() const { return warnings_; }

  WeightChanges Read(at::ScalarType dtype) const;

  [[noreturn]] void Refuse(const std::string& reason) const;

 private:
  // The names of the file's tensors that change one parameter. An absent tensor has an empty name.
  struct Match {
    const model::Parameter* parameter = nullptr;
    StoredName stored;
    const LoraHeader::Layer* layer = nullptr;
    std::string a, b, difference, b_bias;
    double scale = 1;
  };

  // Returns the file's layers that the model lacks.
  std::set<std::string> MatchLayers();
  bool HasRightShapes(const Match& match) const;
  void FindScales();
  void Warn(const std::string& warning);

  std::string key_;
  const model::Model& model_;
  LoraHeader header_;
  SafetensorsFile file_;
  std::vector<Match> matches_;
  std::vector<std::string> warnings_;
};

}  // namespace dsv::trainer
