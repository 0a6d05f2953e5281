#include "attention/task_runner.h"

#include <ATen/ATen.h>

namespace dsv::attention {
namespace {

at::Tensor GlobalMask(const Sequence& sequence, const at::Tensor& query) {
  if (sequence.global_tokens == 0) return {};
  // A copy, since the caller may reuse its memory before the backward pass.
  if (sequence.global_mask.defined()) return sequence.global_mask.clone();
  return at::ones({query.size(0), sequence.global_tokens}, query.options().dtype(at::kBool));
}

// `key_features` may go on past the grid's tokens.
kernels::SparsePattern ChoosePattern(const sparsity::Controller& controller, const BlockCall& call,
                                     const Task& task, const at::Tensor& query,
                                     const at::Tensor& key_features) {
  const sparsity::HeadSet heads = {call.block, task.heads};
  const sparsity::TokenGrid& grid = call.sequence.grid;
  const at::Tensor features =
      key_features.defined() ? key_features.narrow(2, 0, grid.tokens()) : key_features;
  std::vector<at::Tensor> selections;
  int64_t done = 0;
  for (const TokenRange& range : task.queries) {
    const int64_t count = range.Intersect({0, grid.tokens()}).size();
    if (count == 0) break;
    selections.push_back(
        controller.Select(heads, {query.narrow(2, done, count), range.begin}, features, grid));
    done += count;
  }
  return {.selection = selections.size() == 1 ? selections[0] : at::cat(selections, 2),
          .key_counts = heads.Take(controller.KeyCounts(call.block, grid.tokens())),
          .group_size = controller.group_size(),
          .tail = controller.options().tail,
          .global_mask = GlobalMask(call.sequence, query)};
}

// The grid's rows, then the global ones.
std::vector<at::Tensor> SplitQueries(const at::Tensor& rows, const TaskState& state) {
  return rows.split_with_sizes({rows.size(2) - state.global_queries, state.global_queries}, 2);
}

// Token by token, as a model's activations lie.
at::Tensor JoinQueries(const at::Tensor& of_grid, const at::Tensor& global) {
  return at::cat({of_grid.transpose(1, 2), global.transpose(1, 2)}, 1).transpose(1, 2);
}

at::Tensor Attend(const TaskInputs& inputs, TaskState& state) {
  if (state.global_queries == 0) {
    return sparsity::Attend(inputs.query, inputs.key, inputs.value, state.attention);
  }
  const auto queries = SplitQueries(inputs.query, state);
  return JoinQueries(sparsity::Attend(queries[0], inputs.key, inputs.value, state.attention),
                     sparsity::DenseAttention(queries[1], inputs.key, inputs.value, state.global));
}

kernels::AttentionGradients AttendBackward(const TaskInputs& inputs, const at::Tensor& output,
                                           const at::Tensor& output_gradient,
                                           const TaskState& state) {
  const auto queries = SplitQueries(inputs.query, state);
  const auto outputs = SplitQueries(output, state);
  const auto upstream = SplitQueries(output_gradient, state);
  kernels::AttentionGradients gradients = sparsity::AttendBackward(
      upstream[0], queries[0], inputs.key, inputs.value, outputs[0], state.attention);
  if (state.global_queries == 0) return gradients;
  const kernels::AttentionGradients global = sparsity::DenseAttentionBackward(
      upstream[1], queries[1], inputs.key, inputs.value, outputs[1], state.global);
  return {JoinQueries(gradients.query, global.query), gradients.key.add_(global.key),
          gradients.value.add_(global.value)};
}

}  // namespace

void TaskRunner::Select(const BlockCall& call, const Task& task, const at::Tensor& query,
                        const at::Tensor& key_features, TaskState& state) {
  state.attention.pattern =
      Time([&] { return ChoosePattern(*controller_, call, task, query, key_features); });
}

at::Tensor TaskRunner::Forward(const BlockCall& call, const Task& task, const TaskInputs& inputs,
                               TaskState& state) {
  const Sequence& sequence = call.sequence;
  const bool dense = task.kind == TaskKind::kDense;
  if (!dense) state.global_queries = task.QueryCount() - task.QueriesBefore(sequence.grid.tokens());
  if (sequence.global_mask.defined() && (dense || state.global_queries > 0)) {
    (dense ? state.attention.dense : state.global).key_bias =
        sparsity::KeyBias(sequence.global_mask, inputs.key);
  }

  std::optional<kernels::SparsePattern>& pattern = state.attention.pattern;
  at::Tensor output = Time([&] {
    if (!dense && !pattern) {
      const at::Tensor features =
          controller_->scorer().KeyFeatures({call.block, task.heads}, inputs.key);
      pattern = ChoosePattern(*controller_, call, task, inputs.query, features);
    }
    return Attend(inputs, state);
  });
  if (pattern) state.selection = store_.Keep(std::exchange(pattern->selection, {}));
  return output;
}

kernels::AttentionGradients TaskRunner::Backward(const TaskInputs& inputs, const at::Tensor& output,
                                                 const at::Tensor& output_gradient,
                                                 TaskState state) {
  if (state.attention.pattern) {
    state.attention.pattern->selection = SelectionStore::Restore(state.selection, device_);
  }
  return Time([&] { return AttendBackward(inputs, output, output_gradient, state); });
}

}  // namespace dsv::attention
