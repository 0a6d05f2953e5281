#include "coordinator/run_folder/metrics_file.h"

#include <fcntl.h>
#include <google/protobuf/reflection.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv::coordinator {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

constexpr std::string_view kLineStart = R"({"step":)";
constexpr off_t kChunkBytes = 8 << 10;

// Protobuf's own JSON would quote 64-bit integers. This handles only StepMetrics' field types.
Json ToJson(const Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  Json object = Json::object();
  for (int index = 0; index < message.GetDescriptor()->field_count(); ++index) {
    const FieldDescriptor* const field = message.GetDescriptor()->field(index);
    if (field->has_presence() && !reflection.HasField(message, field)) continue;
    const FieldDescriptor::CppType type = field->cpp_type();
    if (type == FieldDescriptor::CPPTYPE_STRING && !reflection.HasField(message, field)) continue;
    if (field->is_map() && reflection.FieldSize(message, field) == 0) continue;
    Json& value = object[field->name()];
    if (field->is_repeated()) {
      if (type != FieldDescriptor::CPPTYPE_DOUBLE) continue;
      value = Json::array();
      for (const double element : reflection.GetRepeatedFieldRef<double>(message, field)) {
        value.push_back(element);
      }
    } else if (type == FieldDescriptor::CPPTYPE_DOUBLE) {
      value = reflection.GetDouble(message, field);
    } else if (type == FieldDescriptor::CPPTYPE_INT64) {
      value = reflection.GetInt64(message, field);
    } else if (type == FieldDescriptor::CPPTYPE_INT32) {
      value = reflection.GetInt32(message, field);
    } else if (type == FieldDescriptor::CPPTYPE_BOOL) {
      value = reflection.GetBool(message, field);
    } else if (type == FieldDescriptor::CPPTYPE_STRING) {
      value = reflection.GetString(message, field);
    } else if (type == FieldDescriptor::CPPTYPE_MESSAGE) {
      value = ToJson(reflection.GetMessage(message, field));
    }
  }
  return object;
}

std::optional<int64_t> StepOfWholeLine(std::string_view line) {
  if (!line.starts_with(kLineStart) || !line.ends_with('\n')) return std::nullopt;
  int64_t number = 0;
  const auto parsed = std::from_chars(&line[kLineStart.size()], line.data() + line.size(), number);
  return parsed.ec == std::errc() ? std::optional(number) : std::nullopt;
}

struct Cut {
  int64_t last_step = 0;  // The step of the last line before the cut.
  off_t offset = 0;
  off_t file_bytes = 0;
};

// Returns the position after the last whole line up to `step`, or nullopt on an error. It reads
// from the end, since the file may hold millions of lines.
std::optional<Cut> FindCut(int fd, int64_t step) {
  Cut cut{.file_bytes = lseek(fd, 0, SEEK_END)};
  if (cut.file_bytes < 0) return std::nullopt;
  off_t start = cut.file_bytes;
  // The file from `start` onwards, without the lines that are already known to be after `step`.
  std::string tail;
  while (start > 0 || !tail.empty()) {
    const size_t newline = tail.size() < 2 ? std::string::npos : tail.rfind('\n', tail.size() - 2);
    if (newline == std::string::npos && start > 0) {
      std::string chunk(std::min(start, kChunkBytes), '\0');
      start -= std::ssize(chunk);
      if (pread(fd, chunk.data(), chunk.size(), start) != std::ssize(chunk)) return std::nullopt;
      tail.insert(0, chunk);
      continue;
    }
    const size_t line = newline == std::string::npos ? 0 : newline + 1;
    const std::optional<int64_t> found = StepOfWholeLine(std::string_view(tail).substr(line));
    if (found && *found <= step) {
      cut.last_step = *found;
      break;
    }
    tail.resize(line);
  }
  cut.offset = start + std::ssize(tail);
  return cut;
}

absl::StatusOr<UniqueFd> Open(const std::filesystem::path& path) {
  return OpenFile(path, O_RDWR | O_CREAT | O_NOFOLLOW);
}

}  // namespace

absl::StatusOr<MetricsFile::End> MetricsFile::FindEnd() const {
  DSV_ASSIGN_OR_RETURN(const UniqueFd file, Open(path_));
  const std::optional<Cut> cut = FindCut(file.get(), std::numeric_limits<int64_t>::max());
  if (!cut) return FileError("read", path_);
  if (cut->offset < cut->file_bytes && ftruncate(file.get(), cut->offset) != 0) {
    return FileError("shorten", path_);
  }
  return End{cut->last_step, cut->offset};
}

absl::Status MetricsFile::Append(std::span<const v1::StepMetrics> steps, const End& end) const {
  std::string text;
  for (const v1::StepMetrics& step : steps) {
    Json line = ToJson(step);
    line["stage"] = step.stage() == v1::STAGE_SPARSE ? "sparse" : "dense";
    if (!step.metrics().empty()) {
      line["metrics"] = std::map<std::string, double>(step.metrics().begin(), step.metrics().end());
    }
    text += line.dump() + "\n";
  }
  DSV_ASSIGN_OR_RETURN(UniqueFd file, Open(path_));
  const off_t bytes = lseek(file.get(), 0, SEEK_END);
  if (bytes < 0) return FileError("write to", path_);
  if (bytes != end.bytes) return absl::AbortedError("another process writes to " + path_.string());
  // NFS reports a full disk only when the file is closed.
  const bool written = WriteAll(file.get(), text) && close(file.Release()) == 0;
  return written ? absl::OkStatus() : FileError("write to", path_);
}

absl::Status MetricsFile::RewindTo(int64_t step, const std::filesystem::path& aside) const {
  DSV_ASSIGN_OR_RETURN(const UniqueFd file, Open(path_));
  const std::optional<Cut> cut = FindCut(file.get(), step);
  if (!cut) return FileError("read", path_);
  if (cut->offset == cut->file_bytes) return absl::OkStatus();
  std::string later(cut->file_bytes - cut->offset, '\0');
  if (pread(file.get(), later.data(), later.size(), cut->offset) != std::ssize(later)) {
    return FileError("read", path_);
  }
  DSV_RETURN_IF_ERROR(WriteFileAtomically(aside, later));
  const bool shortened = ftruncate(file.get(), cut->offset) == 0 && fsync(file.get()) == 0;
  return shortened ? absl::OkStatus() : FileError("shorten", path_);
}

absl::Status MetricsFile::Sync() const { return SyncPath(path_); }

}  // namespace dsv::coordinator
