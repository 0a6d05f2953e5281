#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "worker/io/safetensors.h"

namespace dsv::trainer {

// Several safetensors files, read as one. A tensor may be spread over them in flat pieces, each
// under the tensor's name; the metadata key kBeginPrefix + name says where a piece starts.
class TensorFiles {
 public:
  static constexpr char kBeginPrefix[] = "begin/";

  explicit TensorFiles(const std::vector<std::filesystem::path>& files);

  bool HasNameStartingWith(const std::string& prefix) const {
    const auto next = pieces_.lower_bound(prefix);
    return next != pieces_.end() && next->first.starts_with(prefix);
  }

  // Returns elements [begin, begin + count) of the flattened tensor, or throws if any is missing.
  at::Tensor Read(const std::string& name, int64_t begin, int64_t count) const;

 private:
  std::vector<SafetensorsFile> files_;
  std::map<std::string, std::map<int64_t, size_t>> pieces_;  // Tensor name -> start -> file.
};

}  // namespace dsv::trainer
