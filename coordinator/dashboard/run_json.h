#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace dsv::dashboard {

// Describes a run for the page that compares runs, from its folder alone: its steps, checkpoints,
// samples and settings. The steps of a long run are thinned out.
absl::StatusOr<std::string> RunJson(const std::filesystem::path& run);

}  // namespace dsv::dashboard
