// TaskRunner computes a task (some queries of some heads, on one rank; see schedule.h), once the
// task's inputs have arrived from the ranks that hold those tokens in the model's other layers.
//
// A sparse task forms groups of queries and selects the best-scoring keys for each group. The
// scores come from features, which are usually low-rank projections of the queries and keys. Groups
// are formed within a cell, a fixed range of tokens that several ranks may share. Global tokens,
// such as text, follow the video's tokens, and their queries always run dense. A segment is a range
// of queries that see the same keys.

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

// The queries of Task::received, and the keys and values of Task::keys, each as [batch, task's
// heads, tokens, head_dim]. Under grouped-query attention the keys and values have fewer heads.
struct TaskInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  // The queries' features, which are defined only if ranks share a cell. Those ranks must form
  // identical groups, so each query's features are computed once, by the rank that owns the query.
  at::Tensor query_features;
};

// Everything that a task's backward pass needs besides the task's inputs and output.
struct TaskState {
  // Only a sparse task sets the next three fields. Forward moves the selected keys' bit mask out of
  // `pattern` and into `selection`.
  std::optional<kernels::SparsePattern> pattern;
  SelectionStore::Entry selection;
  at::Tensor log_sum_exp;
  // The queries that use dense attention: all queries of a dense task, or the global tokens'
  // queries of a sparse task.
  std::vector<sparsity::DensePiece> dense;
};

// Describes one transformer block's attention over clips that all have the same `key_counts`.
struct BlockCall {
  int64_t block = 0;
  Sequence sequence;
  // For each head, the number of keys that a query group selects, or kDenseHead if the head is
  // dense. If the attention mask has several segments, this is the mean over all queries.
  std::vector<int64_t> key_counts;
  bool dense = false;  // Whether every head runs dense because the caller asked for that.
  // The number of consecutive query heads that share one head of keys and values.
  int64_t heads_per_key = 1;
  // Like `key_counts`, but as [segments, heads]. The list may be empty if there is one segment.
  std::vector<int64_t> segment_counts;
};

class TaskRunner {
 public:
  // `controller` must outlive this object, and may be null if every task is dense. The bit masks of
  // selected keys may use up to `selection_bytes` on the device; further masks move to host memory.
  TaskRunner(const sparsity::Controller* controller, at::Device device, int64_t selection_bytes)
      : controller_(controller), device_(device), stopwatch_(device), store_(selection_bytes) {}

  // Returns a state that makes Select and Forward reuse the keys that an earlier task selected.
  TaskState WithSelectionOf(const TaskState& earlier, const BlockCall& call) const;
  // Chooses a sparse task's keys before Forward, so that the rank can fetch only those keys. Select
  // reads only the queries and `key_features`, and does nothing if `state` has selected keys.
  void Select(const BlockCall& call, const Task& task, const TaskInputs& inputs,
              const at::Tensor& key_features, TaskState& state);

  // Returns the task's output. A sparse task first selects keys if `state` has no selected keys.
  at::Tensor Forward(const BlockCall& call, const Task& task, const TaskInputs& inputs,
                     TaskState& state);
  kernels::AttentionGradients Backward(const TaskInputs& inputs, const at::Tensor& output,
                                       const at::Tensor& output_gradient, TaskState state);

  const sparsity::Controller* controller() const { return controller_; }
  void set_timing(bool timing) { timing_ = timing; }
  // Returns the stopwatch that has timed the tasks since the last call, and starts a new one.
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
