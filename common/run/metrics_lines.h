#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "absl/status/statusor.h"

namespace dsv {

// Visits the lines of a run's metrics.jsonl from the byte `offset` on, and returns the offset after
// the last whole line. A line that is not an object with a step is skipped, and a missing file has
// no lines.
absl::StatusOr<int64_t> ReadMetricsLines(const std::filesystem::path& run, int64_t offset,
                                         const std::function<void(const nlohmann::json&)>& visit);

// Returns the number that a line holds under `name`. The file stores non-finite numbers as null,
// which is returned as NaN.
std::optional<double> NumberIn(const nlohmann::json& line, const char* name);

}  // namespace dsv
