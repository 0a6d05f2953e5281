// Finds one transformer's tensors in one or more safetensors files, under any of the names that its
// model family uses, with or without a prefix. It reads only the headers.

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "models/family.h"

namespace dsv {

// The limit on a model's JSON files, such as its configuration. Real ones are far smaller.
inline constexpr uintmax_t kMaxModelJsonBytes = 4'000'000;

class StoredTensors {
 public:
  struct Tensor {
    size_t file = 0;  // An index into files().
    std::string key;  // The tensor's name in that file.
    std::string dtype;
    std::vector<int64_t> shape;
  };
  // The stored tensor, and the rows of it, that make up one of the model's tensors.
  struct Match {
    StoredName name;
    const Tensor* tensor = nullptr;
    const Tensor* scale = nullptr;  // What an FP8 matrix is multiplied by.
    std::vector<int64_t> shape;
  };

  // `path` is a safetensors file, or a folder with diffusers' file names or just one such file.
  static absl::StatusOr<StoredTensors> Open(const std::filesystem::path& path);

  const std::vector<std::filesystem::path>& files() const { return files_; }
  // Returns the tensors' names without their prefix, omitting FP8 scales and unused tensors.
  std::vector<std::string> WeightNames() const;
  // Finds the tensor that diffusers calls `name`.
  std::optional<Match> Find(const Family& family, const std::string& name) const;

 private:
  const Tensor* Get(const std::string& name) const;

  std::vector<std::filesystem::path> files_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace dsv
