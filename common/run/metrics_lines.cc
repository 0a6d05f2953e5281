#include "common/run/metrics_lines.h"

#include <fcntl.h>
#include <unistd.h>

#include <limits>
#include <string>

#include "common/data/json_fields.h"
#include "common/run/run_layout.h"
#include "common/system/files.h"

namespace dsv {
namespace {

constexpr size_t kChunkBytes = 64 << 10;
// A longer line means that the file is damaged, so it is skipped.
constexpr size_t kMaxLineBytes = 1 << 20;

nlohmann::json ParseOrNull(std::string_view text) {
  try {
    return ParseJson(text);
  } catch (const JsonError&) {
    return nullptr;
  }
}

}  // namespace

absl::StatusOr<int64_t> ReadMetricsLines(const std::filesystem::path& run, int64_t offset,
                                         const std::function<void(const nlohmann::json&)>& visit) {
  const std::filesystem::path path = run / kMetricsFileName;
  const absl::StatusOr<UniqueFd> file = OpenFile(path, O_RDONLY);
  if (absl::IsNotFound(file.status())) return offset;
  if (!file.ok()) return file.status();
  std::string unread;  // The file from `offset` on.
  while (true) {
    const size_t before = unread.size();
    unread.resize(before + kChunkBytes);
    const ssize_t got = pread(file->get(), &unread[before], kChunkBytes, offset + before);
    if (got < 0) return FileError("read", path);
    if (got == 0) return offset;
    unread.resize(before + got);
    size_t start = 0;
    for (size_t end = 0; (end = unread.find('\n', start)) != std::string::npos; start = end + 1) {
      const nlohmann::json line = ParseOrNull(std::string_view(unread).substr(start, end - start));
      if (line.contains("step") && line["step"].is_number_integer()) visit(line);
    }
    if (unread.size() - start > kMaxLineBytes) start = unread.size();
    unread.erase(0, start);
    offset += start;
  }
}

std::optional<double> NumberIn(const nlohmann::json& line, const char* name) {
  const auto found = line.find(name);
  if (found == line.end()) return std::nullopt;
  return found->is_number() ? found->get<double>() : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace dsv
