#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/system/files.h"
#include "common/system/subprocess.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::trainer {

// Passes a job's events to Weights & Biases' own client, in a Python process. Training never waits
// for it, and nothing that it does can fail the job.
class WandbLog {
 public:
  // `assignment.spec` names the project.
  explicit WandbLog(const v1::RankAssignment& assignment);
  WandbLog(const WandbLog&) = delete;
  WandbLog& operator=(const WandbLog&) = delete;
  // Gives the client a short while to send what it has.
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
