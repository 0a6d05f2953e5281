// A run's sparsity profile is the one snapshot of per-head statistics that is kept in its folder.

#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv {

// Whether `later` replaces `earlier` as the run's profile. It does unless fewer of the model's
// `experts` use sparse attention in it, as happens in the dense steps at the end of a run.
bool ReplacesProfile(const v1::SparsitySnapshot& earlier, const v1::SparsitySnapshot& later,
                     int experts);

// NOT_FOUND if the run's folder holds no profile.
absl::StatusOr<v1::SparsitySnapshot> ReadSparsityProfile(const std::filesystem::path& run);

// Writes `snapshot` if it replaces the folder's profile.
absl::Status UpdateSparsityProfile(const std::filesystem::path& run,
                                   const v1::SparsitySnapshot& snapshot, int experts);

}  // namespace dsv
