#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "common/run/step_journal.h"
#include "common/system/files.h"
#include "dsv/v1/trainer.pb.h"
#include "worker/checkpoint/checkpoint_writer.h"
#include "worker/train/channel.h"

namespace dsv::trainer {

// Writes and reports checkpoints, along with the metrics of the steps before them. If the storage
// is unreachable or full, the ranks keep their state in memory and retry until the assignment's
// time limit, or until they are told to stop. Every rank must make the same calls.
class Checkpointer {
 public:
  // `save` must start the writer on the current training state.
  Checkpointer(const v1::RankAssignment& assignment, const attention::ProcessGroup& ranks,
               Channel& channel, std::function<void(CheckpointWriter&)> save);

  // Records that the state after `step` is already saved, and so needs no checkpoint.
  void StartFrom(int64_t step);
  void RecordStep(const v1::StepMetrics& step);
  // Whether, after one more step, the last checkpoint would be older than the job's
  // `checkpoint.every_minutes`. The ranks' clocks differ, so the caller must make them agree.
  bool overdue() const;

  // Starts a checkpoint of the current step, unless that step already has one.
  void Start();
  void Finish();
  bool writing() const { return writer_.writing(); }

  // Waits until the folder that this launch of the job writes to is reachable.
  void AwaitFolder();
  // Stops waiting for failed storage. Call this when the ranks have been told to stop.
  void LosePatience() { stopping_ = true; }

 private:
  void CheckFolder();
  void StartWriter();
  void FinishWriter();
  // Runs `work`. If that fails, it keeps trying to write a checkpoint of the current step instead.
  void Persist(const std::function<void()>& work);
  // Sleeps for up to `seconds`. Returns true if the next try must be the last.
  bool Rest(double seconds, bool out_of_time);
  void ReportTrouble(const std::string& trouble);

  const v1::RankAssignment assignment_;
  const attention::ProcessGroup& ranks_;
  Channel& channel_;
  const std::function<void(CheckpointWriter&)> save_;
  CheckpointWriter writer_;
  StepJournal journal_;
  UniqueFd claim_;  // This lock keeps other jobs out of the run's folder if the coordinator dies.
  std::chrono::steady_clock::time_point saved_at_;
  double step_seconds_ = 0;
  int64_t step_ = 0;
  int64_t saved_step_ = 0;
  bool stopping_ = false;
};

}  // namespace dsv::trainer
