#include "coordinator/run_folder/metrics_file.h"

#include <fcntl.h>
#include <google/protobuf/reflection.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "common/status_macros.h"

namespace dsv::coordinator {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

constexpr std::string_view kLineStart = R"({"step":)";
constexpr off_t kChunkBytes = 64 << 10;

// Protobuf's own JSON would quote 64-bit integers. These are the kinds of field that a step has.
Json ToJson(const Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  Json object = Json::object();
  for (int index = 0; index < message.GetDescriptor()->field_count(); ++index) {
    const FieldDescriptor* const field = message.GetDescriptor()->field(index);
    if (field->has_presence() && !reflection.HasField(message, field)) continue;
    const FieldDescriptor::CppType type = field->cpp_type();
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
    } else if (type == FieldDescriptor::CPPTYPE_MESSAGE) {
      value = ToJson(reflection.GetMessage(message, field));
    }
  }
  return object;
}

bool IsWholeLineUpTo(std::string_view line, int64_t step) {
  if (!line.starts_with(kLineStart) || !line.ends_with('\n')) return false;
  int64_t number = 0;
  const auto parsed = std::from_chars(&line[kLineStart.size()], line.data() + line.size(), number);
  return parsed.ec == std::errc() && number <= step;
}

// Where the last whole line up to `step` ends, or -1 on an error. It reads from the end, since the
// file may hold millions of lines.
off_t EndOfStep(int fd, int64_t step) {
  off_t start = lseek(fd, 0, SEEK_END);
  std::string tail;  // The file from `start` on, less the lines already ruled out.
  while (start > 0 || !tail.empty()) {
    const size_t newline = tail.size() < 2 ? std::string::npos : tail.rfind('\n', tail.size() - 2);
    if (newline == std::string::npos && start > 0) {
      std::string chunk(std::min(start, kChunkBytes), '\0');
      start -= std::ssize(chunk);
      if (pread(fd, chunk.data(), chunk.size(), start) != std::ssize(chunk)) return -1;
      tail.insert(0, chunk);
      continue;
    }
    const size_t line = newline == std::string::npos ? 0 : newline + 1;
    if (IsWholeLineUpTo(std::string_view(tail).substr(line), step)) break;
    tail.resize(line);
  }
  return start + std::ssize(tail);
}

}  // namespace

absl::Status MetricsFile::RewindTo(int64_t step) {
  last_step_.reset();
  if (!file_.valid()) {
    DSV_RETURN_IF_ERROR(CreateFolders(path_.parent_path()));
    DSV_ASSIGN_OR_RETURN(file_, OpenFile(path_, O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW));
  }
  const off_t end = EndOfStep(file_.get(), step);
  if (end < 0 || ftruncate(file_.get(), end) != 0) return FileError("shorten", path_);
  last_step_ = step;
  return absl::OkStatus();
}

absl::Status MetricsFile::Append(const v1::StepMetrics& step) {
  if (!last_step_ || *last_step_ >= step.step()) DSV_RETURN_IF_ERROR(RewindTo(step.step() - 1));
  Json line = ToJson(step);
  line["stage"] = step.stage() == v1::STAGE_SPARSE ? "sparse" : "dense";
  const std::string text = line.dump() + "\n";
  last_step_.reset();
  if (!WriteAll(file_.get(), text)) return FileError("write to", path_);
  last_step_ = step.step();
  return absl::OkStatus();
}

absl::Status MetricsFile::Sync() const {
  return !file_.valid() || fdatasync(file_.get()) == 0 ? absl::OkStatus()
                                                       : FileError("sync", path_);
}

}  // namespace dsv::coordinator
