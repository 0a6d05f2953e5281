#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/system/files.h"
#include "common/system/subprocess.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::trainer {

// Passes a job's events to the Weights & Biases client, which runs in a Python process. Training
// never waits for the client, and a failure in the client cannot fail the job.
class WandbLog {
 public:
  explicit WandbLog(const v1::RankAssignment& assignment);
  WandbLog(const WandbLog&) = delete;
  WandbLog& operator=(const WandbLog&) = delete;
  // Waits briefly for the client to send its remaining events.
  ~WandbLog();

  // Returns a warning, once, if logging has stopped.
  std::optional<std::string> Add(const v1::TrainerEvent& event);

 private:
  absl::Status Start(const v1::RankAssignment& assignment);
  void Flush();

  UniqueFd socket_;
  std::unique_ptr<Subprocess> client_;
  std::string unsent_;
  std::optional<std::string> fault_;
};

}  // namespace dsv::trainer
