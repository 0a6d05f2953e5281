// Reads the list of tensors in a safetensors file's header, without LibTorch.

#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace dsv {

struct SafetensorsHeader {
  struct Entry {
    std::string dtype;  // As the format spells it: "BF16".
    std::vector<int64_t> shape;
    int64_t elements = 0;
    int64_t file_offset = 0;
  };

  std::map<std::string, Entry> entries;
  std::map<std::string, std::string> metadata;
};

// Checks that every tensor lies inside the file. A damaged file, a pickle or a Git LFS pointer is
// INVALID_ARGUMENT, with a message that says which of these it is.
absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const std::filesystem::path& file);

}  // namespace dsv
