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

// Gets an attempt's checkpoints, and the steps behind them, onto storage and reports them. While
// the storage is away or full, the ranks hold their state and keep trying, for as long as their
// assignment allows or until they are told to stop. Every rank makes the same calls.
class Checkpointer {
 public:
  // `save` starts the writer on the present state.
  Checkpointer(const v1::RankAssignment& assignment, const attention::ProcessGroup& ranks,
               Channel& channel, std::function<void(CheckpointWriter&)> save);

  // The ranks begin with the state after `step`, which needs no checkpoint.
  void StartFrom(int64_t step);
  void RecordStep(const v1::StepMetrics& step);
  // Whether one more step would put the last checkpoint further back than the job's
  // `checkpoint.every_minutes`. The ranks' clocks differ, so they must agree on the answer.
  bool overdue() const;

  // Starts a checkpoint of the present step, unless there is one.
  void Start();
  void Finish();
  bool writing() const { return writer_.writing(); }

  // Returns once the attempt's folder is there.
  void AwaitFolder();
  // The ranks are stopping, and will not wait for storage.
  void LosePatience() { stopping_ = true; }

 private:
  void CheckFolder();
  void StartWriter();
  void FinishWriter();
  // Runs `work`; if that fails, waits until a checkpoint of the present step has been written.
  void Persist(const std::function<void()>& work);
  // Returns whether to give up after one more try.
  bool Rest(double seconds, bool out_of_time);
  void ReportTrouble(const std::string& trouble);

  const v1::RankAssignment assignment_;
  const attention::ProcessGroup& ranks_;
  Channel& channel_;
  const std::function<void(CheckpointWriter&)> save_;
  CheckpointWriter writer_;
  StepJournal journal_;
  UniqueFd claim_;  // It keeps other jobs out of the run's folder while the coordinator is down.
  std::chrono::steady_clock::time_point saved_at_;
  double step_seconds_ = 0;
  int64_t step_ = 0;
  int64_t saved_step_ = 0;
  bool stopping_ = false;
};

}  // namespace dsv::trainer
