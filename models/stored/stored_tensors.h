// One transformer's tensors as people have them: in one file or many, under any of its family's
// names, with or without a prefix. Only headers are read.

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
    size_t file = 0;  // In files().
    std::string key;  // In that file.
    std::string dtype;
    std::vector<int64_t> shape;
  };
  // Which rows of which stored tensor make up one of the model's.
  struct Match {
    StoredName name;
    const Tensor* tensor = nullptr;
    const Tensor* scale = nullptr;  // What an FP8 matrix is multiplied by.
    std::vector<int64_t> shape;
  };

  // `path` is a safetensors file, or a folder with diffusers' file names or just one such file.
  static absl::StatusOr<StoredTensors> Open(const std::filesystem::path& path);

  const std::vector<std::filesystem::path>& files() const { return files_; }
  // The tensors' names without their prefix. FP8 scales and tensors that no model uses are left
  // out.
  std::vector<std::string> WeightNames() const;
  // Finds the tensor that diffusers calls `name`.
  std::optional<Match> Find(const Family& family, const std::string& name) const;

 private:
  const Tensor* Get(const std::string& name) const;

  std::vector<std::filesystem::path> files_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace dsv
