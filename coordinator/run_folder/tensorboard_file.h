#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/system/files.h"
#include "dsv/v1/statistics.pb.h"

namespace dsv::coordinator {

// Writes steps to a new TensorBoard event file in `folder`, creating it at the first step. In
// TensorBoard these steps replace what older files hold from that step on.
class TensorBoardFile {
 public:
  explicit TensorBoardFile(std::filesystem::path folder) : folder_(std::move(folder)) {}

  absl::Status Append(const v1::StepMetrics& step, absl::Time now);

 private:
  std::filesystem::path folder_;
  UniqueFd file_;
};

}  // namespace dsv::coordinator
