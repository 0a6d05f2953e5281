// Reads and writes safetensors files. Any problem with a file or its storage throws JobError.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace dsv::trainer {

using TensorMap = std::map<std::string, at::Tensor>;
using Metadata = std::map<std::string, std::string>;

// A file's size and checksum, for detecting damage later.
struct FileDigest {
  int64_t bytes = 0;
  int64_t crc32 = 0;

  bool operator==(const FileDigest&) const = default;
};

FileDigest DigestFile(const std::filesystem::path& file);

// Writes `file` atomically and syncs it. The tensors may be on any device.
FileDigest WriteSafetensors(const std::filesystem::path& file, const TensorMap& tensors,
                            const Metadata& metadata = {});

// A file whose header has been checked. It holds no descriptor, and is thread-safe.
class SafetensorsFile {
 public:
  struct Entry {
    at::ScalarType dtype = at::kFloat;
    std::vector<int64_t> shape;
    int64_t elements = 0;
    int64_t file_offset = 0;
  };

  explicit SafetensorsFile(std::filesystem::path file);

  const std::filesystem::path& path() const { return file_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  const Metadata& metadata() const { return metadata_; }
  const Entry& Find(const std::string& name) const;

  at::Tensor Read(const std::string& name) const;
  // Returns elements [begin, begin + count) of the flattened tensor.
  at::Tensor Read(const std::string& name, int64_t begin, int64_t count) const {
    return ReadRuns(name, {begin}, count).flatten();
  }
  // Reads `count` consecutive elements from each of `starts`, as a tensor of [starts, count].
  at::Tensor ReadRuns(const std::string& name, const std::vector<int64_t>& starts,
                      int64_t count) const;
  TensorMap ReadAll() const;

 private:
  std::filesystem::path file_;
  std::map<std::string, Entry> entries_;
  Metadata metadata_;
};

}  // namespace dsv::trainer
