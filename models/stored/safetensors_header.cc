#include "models/stored/safetensors_header.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/data/json_fields.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLengthBytes = 8;
// The coordinator reads these headers, and parsed JSON can take 40 times the size of its text. The
// largest real models have headers of under 1 MB, with about 20,000 values.
constexpr int64_t kMaxHeaderBytes = 32'000'000;
constexpr int64_t kMaxHeaderValues = 1'000'000;
constexpr int64_t kMaxElements = int64_t{1} << 48;
constexpr size_t kMaxDimensions = 16;

struct NamedType {
  const char* name;
  int64_t bytes;
};
constexpr NamedType kTypes[] = {{"F64", 8},     {"F32", 4},     {"F16", 2}, {"BF16", 2},
                                {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"I64", 8}, {"I32", 4},
                                {"I16", 2},     {"I8", 1},      {"U8", 1},  {"BOOL", 1}};

SafetensorsHeader::Entry ToEntry(const JsonField& field, int64_t data_offset, int64_t data_bytes) {
  const auto* type = std::ranges::find(kTypes, field["dtype"].String(), &NamedType::name);
  if (type == std::end(kTypes)) {
    field["dtype"].Refuse(absl::StrJoin(
        kTypes, ", ", [](std::string* text, const NamedType& each) { text->append(each.name); }));
  }
  const std::vector<int64_t> shape = field["shape"].Integers(0, kMaxElements);
  if (shape.size() > kMaxDimensions) field["shape"].Refuse("at most 16 dimensions");
  int64_t span = 1;  // Skips zero sizes, so that an empty tensor's strides cannot overflow either.
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (size > kMaxElements / span) field["shape"].Refuse("at most 2^48 elements");
    span *= std::max<int64_t>(size, 1);
    elements *= size;
  }
  const std::vector<int64_t> offsets = field["data_offsets"].Integers(0, data_bytes);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != elements * type->bytes) {
    field["data_offsets"].Refuse(absl::StrCat("a range of ", elements * type->bytes, " bytes"));
  }
  return {type->name, shape, elements, data_offset + offsets[0]};
}

SafetensorsHeader Parse(const std::string& text, int64_t file_bytes) {
  const nlohmann::json document = ParseJson(text, kMaxHeaderValues);
  const JsonField root(document);
  const int64_t data_offset = kLengthBytes + std::ssize(text);
  SafetensorsHeader header;
  for (const std::string& name : root.Keys()) {
    const JsonField field = root[name];
    if (name != "__metadata__") {
      header.entries[name] = ToEntry(field, data_offset, file_bytes - data_offset);
    } else if (field.present()) {
      for (const std::string& key : field.Keys()) header.metadata[key] = field[key].String();
    }
  }
  return header;
}

// Guesses the type of a file that does not start with a valid header length, for the error message.
std::string WhatItIs(const std::string& start, int64_t length, int64_t file_bytes) {
  if (start == "version ") return " is a Git LFS pointer; run `git lfs pull` in its repository";
  if (start.starts_with("PK\3\4") || start.starts_with("\x80\2")) {
    return " holds pickled weights, which are never loaded; convert it to safetensors";
  }
  if (start.starts_with("GGUF")) return " is a GGUF file; allowed: safetensors";
  return absl::StrCat(" is damaged or not safetensors: its header claims ", length,
                      " of the file's ", file_bytes, " bytes");
}

}  // namespace

absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const fs::path& file) {
  // Opening must not wait for a writer if the path is a pipe.
  DSV_ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(file, O_RDONLY | O_NONBLOCK));
  std::error_code error;
  const auto size = static_cast<int64_t>(fs::file_size(file, error));
  DSV_RETURN_IF_ERROR(absl::ErrnoToStatus(error.value(), "cannot read " + file.string()));
  std::string start(kLengthBytes, '\0');
  DSV_RETURN_IF_ERROR(ReadAt(fd, file, 0, start.data(), kLengthBytes));
  int64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length < 2 || length > size - kLengthBytes) {
    return Invalid(file.string() + WhatItIs(start, length, size));
  }
  if (length > kMaxHeaderBytes) {
    return Invalid(file.string(), " has a header of ", length, " bytes; allowed: at most ",
                   kMaxHeaderBytes);
  }
  std::string text(length, '\0');
  DSV_RETURN_IF_ERROR(ReadAt(fd, file, kLengthBytes, text.data(), length));
  try {
    return Parse(text, size);
  } catch (const JsonError& fault) {
    return Invalid(file.string(), " is damaged or not safetensors: ", fault.what());
  }
}

}  // namespace dsv
