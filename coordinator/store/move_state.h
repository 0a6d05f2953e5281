#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace dsv::coordinator {

// Copies an SQLite database that nothing is using into a PostgreSQL one that holds no job, all or
// nothing, and renames the file so that no coordinator starts on it. Returns the number of jobs.
absl::StatusOr<int64_t> MoveState(const std::filesystem::path& file, const std::string& url);

}  // namespace dsv::coordinator
