#include "attention/task_runner.h"

#include <ATen/ATen.h>

namespace dsv::attention {
namespace {

kernels::SparsePattern ChoosePattern(const sparsity::Controller& controller, const BlockCall& call,
                                     const Task& task, const at::Tensor& query,
                                     const at::Tensor& key_features) {
  const sparsity::HeadSet heads = {call.block, task.heads};
  std::vector<at::Tensor> selections;
  int64_t done = 0;
  for (const TokenRange& range : task.queries) {
    selections.push_back(controller.Select(
        heads, {query.narrow(2, done, range.size()), range.begin}, key_features, call.grid));
    done += range.size();
  }
  return {.selection = selections.size() == 1 ? selections[0] : at::cat(selections, 2),
          .key_counts = heads.Take(controller.KeyCounts(call.block, call.grid.tokens())),
          .group_size = controller.group_size(),
          .tail = controller.options().tail};
}

}  // namespace

void TaskRunner::Select(const BlockCall& call, const Task& task, const at::Tensor& query,
                        const at::Tensor& key_features, TaskState& state) {
  state.attention.pattern =
      stopwatch_.Time([&] { return ChoosePattern(*controller_, call, task, query, key_features); });
}

at::Tensor TaskRunner::Forward(const BlockCall& call, const Task& task, const TaskInputs& inputs,
                               TaskState& state) {
  std::optional<kernels::SparsePattern>& pattern = state.attention.pattern;
  at::Tensor output = stopwatch_.Time([&] {
    if (task.kind != TaskKind::kDense && !pattern) {
      const at::Tensor features =
          controller_->scorer().KeyFeatures({call.block, task.heads}, inputs.key);
      pattern = ChoosePattern(*controller_, call, task, inputs.query, features);
    }
    return sparsity::Attend(inputs.query, inputs.key, inputs.value, state.attention);
  });
  if (pattern) state.selection = store_.Keep(std::exchange(pattern->selection, {}));
  return output;
}

kernels::AttentionGradients TaskRunner::Backward(const TaskInputs& inputs, const at::Tensor& output,
                                                 const at::Tensor& output_gradient,
                                                 const TaskState& state) {
  sparsity::AttentionState attention = state.attention;
  if (attention.pattern) {
    attention.pattern->selection = SelectionStore::Restore(state.selection, device_);
  }
  return stopwatch_.Time([&] {
    return sparsity::AttendBackward(output_gradient, inputs.query, inputs.key, inputs.value, output,
                                    attention);
  });
}

}  // namespace dsv::attention
