#include "worker/io/safetensors.h"

#include <ATen/ATen.h>
#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/system/files.h"
#include "models/stored/safetensors_header.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr int64_t kLengthBytes = 8;
constexpr char kMetadataKey[] = "__metadata__";

struct NamedType {
  std::string_view name;
  at::ScalarType dtype;
};
constexpr NamedType kTypes[] = {{"F64", at::kDouble},
                                {"F32", at::kFloat},
                                {"F16", at::kHalf},
                                {"BF16", at::kBFloat16},
                                {"F8_E4M3", at::kFloat8_e4m3fn},
                                {"F8_E5M2", at::kFloat8_e5m2},
                                {"I64", at::kLong},
                                {"I32", at::kInt},
                                {"I16", at::kShort},
                                {"I8", at::kChar},
                                {"U8", at::kByte},
                                {"BOOL", at::kBool}};

// Opening must not wait for a writer if the path is a pipe.
UniqueFd OpenForReading(const fs::path& file) {
  return OrThrow(OpenFile(file, O_RDONLY | O_NONBLOCK));
}

void AddToDigest(FileDigest& digest, std::string_view bytes) {
  if (bytes.empty()) return;  // zlib resets the checksum if it is given a null pointer.
  digest.bytes += std::ssize(bytes);
  digest.crc32 = crc32_z(digest.crc32, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

// Widest elements first, so that each tensor is aligned for readers that map the file.
std::vector<std::pair<std::string, at::Tensor>> InFileOrder(const TensorMap& tensors) {
  std::vector<std::pair<std::string, at::Tensor>> ordered;
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (tensor.element_size() == width) ordered.emplace_back(name, tensor);
    }
  }
  TORCH_CHECK(ordered.size() == tensors.size(), "safetensors cannot hold 16-byte elements");
  return ordered;
}

std::string Header(const std::vector<std::pair<std::string, at::Tensor>>& tensors,
                   const Metadata& metadata) {
  nlohmann::json header = nlohmann::json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &NamedType::dtype);
    TORCH_CHECK(type != std::end(kTypes), "cannot store ", name, " of type ", tensor.dtype());
    header[name] = {{"dtype", type->name},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace

FileDigest DigestFile(const fs::path& file) {
  const UniqueFd fd = OpenForReading(file);
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(file, error));
  OrThrow(absl::ErrnoToStatus(error.value(), "cannot read " + file.string()));
  FileDigest digest;
  std::string buffer;
  while (digest.bytes < size) {
    buffer.resize(std::min<int64_t>(size - digest.bytes, 4 << 20));
    OrThrow(ReadAt(fd, file, digest.bytes, buffer.data(), std::ssize(buffer)));
    AddToDigest(digest, buffer);
  }
  return digest;
}

FileDigest WriteSafetensors(const fs::path& file, const TensorMap& tensors,
                            const Metadata& metadata) {
  const fs::path partial = file.string() + ".partial";
  const auto ordered = InFileOrder(tensors);
  FileDigest digest;
  try {
    const UniqueFd fd = OrThrow(OpenFile(partial, O_WRONLY | O_CREAT | O_TRUNC));
    const auto write = [&](std::string_view bytes) {
      if (!WriteAll(fd.get(), bytes)) OrThrow(FileError("write", file));
      AddToDigest(digest, bytes);
    };
    write(Header(ordered, metadata));
    for (const auto& [name, tensor] : ordered) {
      const at::Tensor packed = tensor.cpu().contiguous();
      write({static_cast<const char*>(packed.const_data_ptr()), packed.nbytes()});
    }
    if (fsync(fd.get()) != 0) OrThrow(FileError("write", file));
    OrThrow(RenameDurably(partial, file));
  } catch (...) {
    unlink(partial.c_str());
    throw;
  }
  return digest;
}

SafetensorsFile::SafetensorsFile(fs::path file) : file_(std::move(file)) {
  SafetensorsHeader header = OrThrow(ReadSafetensorsHeader(file_));
  metadata_ = std::move(header.metadata);
  for (auto& [name, entry] : header.entries) {
    entries_[name] = {std::ranges::find(kTypes, entry.dtype, &NamedType::name)->dtype,
                      std::move(entry.shape), entry.elements, entry.file_offset};
  }
}

const SafetensorsFile::Entry& SafetensorsFile::Find(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    throw JobError(absl::StrCat(file_.string(), " holds no tensor named ", name));
  }
  return found->second;
}

at::Tensor SafetensorsFile::Read(const std::string& name) const {
  const Entry& entry = Find(name);
  return Read(name, 0, entry.elements).view(entry.shape);
}

at::Tensor SafetensorsFile::ReadRuns(const std::string& name, const std::vector<int64_t>& starts,
                                     int64_t count) const {
  const Entry& entry = Find(name);
  // Booleans are read as bytes, since a bool that is neither 0 nor 1 is undefined behaviour.
  const at::Tensor runs =
      at::empty({std::ssize(starts), count}, entry.dtype == at::kBool ? at::kByte : entry.dtype);
  const UniqueFd fd = OpenForReading(file_);
  for (int64_t first = 0, end = 1; first < std::ssize(starts); first = end++) {
    // Adjacent runs are read together.
    while (end < std::ssize(starts) && starts[end] == starts[end - 1] + count) ++end;
    const int64_t elements = (end - first) * count;
    TORCH_CHECK(starts[first] >= 0 && elements <= entry.elements - starts[first], name, " has ",
                entry.elements, " elements; asked for ", elements, " from ", starts[first]);
    OrThrow(ReadAt(fd, file_, entry.file_offset + starts[first] * runs.element_size(),
                   runs[first].data_ptr(), elements * runs.element_size()));
  }
  return runs.to(entry.dtype);
}

TensorMap SafetensorsFile::ReadAll() const {
  TensorMap tensors;
  for (const auto& [name, entry] : entries_) tensors[name] = Read(name);
  return tensors;
}

}  // namespace dsv::trainer
