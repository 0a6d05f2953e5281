// Computes a task, which is one rank's share of some heads, once its rows have arrived.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>

#include "attention/schedule.h"
#include "attention/selection_store.h"
#include "attention/sequence.h"
#include "attention/sparsity/controller.h"
#include "attention/sparsity/device.h"
#include "attention/sparsity/selecting/attention.h"

namespace dsv::attention {

// The task's queries, and the whole clip's keys and values: [batch, its heads, tokens, head_dim].
struct TaskInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor query_features;  // These come with the queries when ranks share a cell.
};

// What a task's backward pass needs besides its inputs and output.
struct TaskState {
  sparsity::AttentionState attention;  // Its selection moves to `selection` after Forward.
  SelectionStore::Entry selection;
  // A sparse task's last queries may be global, and run dense.
  int64_t global_queries = 0;
  sparsity::DenseState global;
};

// One block's attention over some clips that share their key counts.
struct BlockCall {
  int64_t block = 0;
  Sequence sequence;
  std::vector<int64_t> key_counts;  // For each head, the keys that a group selects, or kDenseHead.
  bool dense = false;  // Whether every head runs dense because the caller asked for that.
};

class TaskRunner {
 public:
  // `controller` must outlive this, and may be null if every task is dense. Selections beyond
  // `selection_bytes` are offloaded.
  TaskRunner(const sparsity::Controller* controller, at::Device device, int64_t selection_bytes)
      : controller_(controller), device_(device), stopwatch_(device), store_(selection_bytes) {}

  // A state with which Select and Forward take the keys that an earlier task took.
  TaskState WithSelectionOf(const TaskState& earlier, const BlockCall& call) const;
  // Chooses a sparse task's keys ahead of Forward, for a rank that so far has only their features.
  void Select(const BlockCall& call, const Task& task, const TaskInputs& inputs,
              const at::Tensor& key_features, TaskState& state);

  at::Tensor Forward(const BlockCall& call, const Task& task, const TaskInputs& inputs,
                     TaskState& state);
  kernels::AttentionGradients Backward(const TaskInputs& inputs, const at::Tensor& output,
                                       const at::Tensor& output_gradient, TaskState state);

  const sparsity::Controller* controller() const { return controller_; }
  void set_timing(bool timing) { timing_ = timing; }
  // Returns the stopwatch that has timed the work since the last call.
  sparsity::Stopwatch TakeStopwatch() {
    return std::exchange(stopwatch_, sparsity::Stopwatch(device_));
  }

 private:
  template <typename Work>
  auto Time(const Work& work) {
    return timing_ ? stopwatch_.Time(work) : work();
  }

  const sparsity::Controller* controller_;
  at::Device device_;
  sparsity::Stopwatch stopwatch_;
  bool timing_ = true;
  SelectionStore store_;
};

}  // namespace dsv::attention
