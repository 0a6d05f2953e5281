// TaskRunner computes a task, which is one rank's share of the queries of some heads, once its
// inputs have arrived from the ranks that own them.
//
// A sparse task forms groups of queries and selects keys for each group. It scores the keys by
// their features, which are usually low-rank projections. Groups are formed within a cell, a fixed
// range of tokens that several ranks may share. Global tokens, such as text, follow the video's
// tokens, and their queries always run dense. schedule.h defines Task, and mask/mask.h defines a
// mask's segments.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "attention/execution/schedule.h"
#include "attention/execution/selection_store.h"
#include "attention/sequence.h"
#include "attention/sparsity/controller.h"
#include "attention/sparsity/device.h"
#include "attention/sparsity/masked_attention.h"

namespace dsv::attention {

// This holds the rows of Task::held and of Task::keys, each as [batch, the task's
// heads, tokens, head_dim]. The keys and values may have fewer heads, and then equal numbers of
// consecutive query heads share each key head.
struct TaskInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  // The owning ranks send these with the queries when ranks share a cell. Otherwise it is
  // undefined.
  at::Tensor query_features;
};

// This holds what a task's backward pass needs besides its inputs and output.
struct TaskState {
  // Only a sparse task sets the next three fields. Forward moves the selected keys' bit mask out of
  // `pattern` and into `selection`.
  std::optional<kernels::SparsePattern> pattern;
  SelectionStore::Entry selection;
  at::Tensor log_sum_exp;
  // The queries that run dense. In a dense task that is all of them, and in a sparse task it is the
  // global tokens' queries at its end.
  std::vector<sparsity::DensePiece> dense;
};

// This describes one block's attention over clips that have the same `key_counts`.
struct BlockCall {
  int64_t block = 0;
  Sequence sequence;
  // For each head, this is the number of keys that a query group selects, or kDenseHead. If there
  // are several segments, it is the mean over the queries.
  std::vector<int64_t> key_counts;
  bool dense = false;  // Whether every head runs dense because the caller asked for that.
  // The number of consecutive query heads that share one head of keys and values.
  int64_t heads_per_key = 1;
  // This has each segment's own `key_counts` in turn. It may be empty if there is one segment.
  std::vector<int64_t> segment_counts;
};

class TaskRunner {
 public:
  // `controller` must outlive this, and may be null if every task is dense. Once the selections
  // kept for the backward pass take `selection_bytes` on the device, further ones move to host
  // memory.
  TaskRunner(const sparsity::Controller* controller, at::Device device, int64_t selection_bytes)
      : controller_(controller), device_(device), stopwatch_(device), store_(selection_bytes) {}

  // Returns a state that makes Select and Forward reuse the keys that an earlier task selected.
  TaskState WithSelectionOf(const TaskState& earlier, const BlockCall& call) const;
  // Chooses a sparse task's keys ahead of Forward, so that the rank can fetch only those. It needs
  // just the queries and `key_features`. It does nothing if `state` already has a selection.
  void Select(const BlockCall& call, const Task& task, const TaskInputs& inputs,
              const at::Tensor& key_features, TaskState& state);

  // Returns the task's output. A sparse task first selects its keys, unless `state` already has
  // them.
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
