#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace dsv::coordinator {

// Atomically copies an unused SQLite database into a PostgreSQL database that has no jobs. It then
// renames the file so that no coordinator starts on it. Returns the number of jobs.
absl::StatusOr<int64_t> MoveState(const std::filesystem::path& file, const std::string& url);

}  // namespace dsv::coordinator
