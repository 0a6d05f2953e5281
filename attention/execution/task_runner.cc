#include "attention/execution/task_runner.h"

#include <ATen/ATen.h>

namespace dsv::attention {
namespace {

// Returns bool [batch, global tokens], which is false for padding, or an undefined tensor if there
// are no global tokens. `like` gives the batch size and the device.
at::Tensor GlobalMask(const Sequence& sequence, const at::Tensor& like) {
  if (sequence.global_tokens == 0) return {};
  if (sequence.global_mask.defined()) return sequence.global_mask;
  return at::ones({like.size(0), sequence.global_tokens}, like.options().dtype(at::kBool));
}

std::vector<TokenRange> InGrid(const std::vector<TokenRange>& ranges, int64_t tokens) {
  std::vector<TokenRange> parts;
  for (const TokenRange& range : ranges) {
    if (range.begin < tokens) parts.push_back(range.Intersect({0, tokens}));
  }
  return parts;
}

int64_t GlobalQueries(const BlockCall& call, const Task& task) {
  return task.QueryCount() - task.QueriesBefore(call.sequence.video.tokens());
}

at::Tensor WithoutLast(const at::Tensor& rows, int64_t count) {
  return rows.defined() ? rows.narrow(2, 0, rows.size(2) - count) : rows;
}

// Returns the number of keys to select, as [segments, heads], for the segments in Task::keys.
std::vector<int64_t> ReceivedKeyCounts(const BlockCall& call, const Task& task) {
  if (call.segment_counts.empty()) return call.key_counts;
  const mask::Mask& video = call.sequence.video;
  const int64_t heads = std::ssize(call.key_counts);
  std::vector<int64_t> counts;
  for (int64_t i = 0; i < std::ssize(call.segment_counts); ++i) {
    if (task.KeyRows(video[i / heads].tokens).size() > 0) counts.push_back(call.segment_counts[i]);
  }
  return counts;
}

// Returns the noise levels, as [clips, segments], of the segments in Task::keys.
std::vector<double> ReceivedNoiseLevels(const Sequence& sequence, const Task& task) {
  std::vector<double> levels;
  for (int64_t i = 0; i < std::ssize(sequence.noise_levels); ++i) {
    if (task.KeyRows(sequence.video[i % sequence.video.size()].tokens).size() > 0) {
      levels.push_back(sequence.noise_levels[i]);
    }
  }
  return levels;
}

// Selects the keys for a sparse task, from only the segments that the task has received. Groups
// never cross segments, so leaving out the other segments changes only the keys' indices.
kernels::SparsePattern ChoosePattern(const sparsity::Controller& controller, const BlockCall& call,
                                     const Task& task, const TaskInputs& inputs,
                                     const at::Tensor& key_features) {
  const Sequence& sequence = call.sequence;
  const sparsity::Queries queries = {
      .rows = WithoutLast(inputs.query, GlobalQueries(call, task)),
      .received = task.KeyRows(InGrid(task.received, sequence.video.tokens())),
      .computed = task.KeyRows(InGrid(task.queries, sequence.video.tokens())),
      .features = WithoutLast(inputs.query_features, GlobalQueries(call, task))};
  kernels::SparsePattern pattern = controller.Select(
      {call.block, task.heads}, queries, WithoutLast(key_features, sequence.global_tokens),
      task.ReceivedPartOf(sequence.video), ReceivedKeyCounts(call, task),
      ReceivedNoiseLevels(sequence, task));
  pattern.global_mask = GlobalMask(sequence, inputs.query);
  return pattern;
}

// Returns the task's queries that use dense attention, split into ranges that see the same keys.
std::vector<sparsity::DensePiece> DensePieces(const Sequence& sequence, const Task& task,
                                              const at::Tensor& key) {
  const int64_t first = task.kind == TaskKind::kDense ? 0 : sequence.video.tokens();
  std::vector<TokenRange> dense = task.queries;
  for (TokenRange& range : dense) range = range.Intersect({first, sequence.tokens()});
  const at::Tensor& mask = sequence.global_mask;
  std::vector<sparsity::DensePiece> pieces =
      sparsity::CutIntoPieces(sequence.video, sequence.global_tokens, dense,
                              mask.defined() ? sparsity::KeyBias(mask, key) : at::Tensor());
  for (sparsity::DensePiece& piece : pieces) piece.keys = task.KeyRows(piece.keys);
  return pieces;
}

std::vector<int64_t> KeyHeads(const TaskInputs& inputs) {
  const int64_t heads = inputs.query.size(1);
  const int64_t sharing = heads / inputs.key.size(1);
  std::vector<int64_t> key_heads;
  for (int64_t head = 0; sharing > 1 && head < heads; ++head) key_heads.push_back(head / sharing);
  return key_heads;
}

// Returns two views of `rows`: the queries that run sparse, and then the queries that run dense.
std::vector<at::Tensor> SplitQueries(const at::Tensor& rows, const TaskState& state) {
  int64_t dense = 0;
  for (const sparsity::DensePiece& piece : state.dense) dense += piece.queries;
  return rows.split_with_sizes({rows.size(2) - dense, dense}, 2);
}

at::Tensor Attend(const TaskInputs& inputs, TaskState& state) {
  const auto queries = SplitQueries(inputs.query, state);
  std::vector<at::Tensor> outputs;
  if (state.pattern) {
    state.pattern->key_heads = KeyHeads(inputs);
    const kernels::AttentionOutput sparse =
        kernels::SparseAttention(queries[0], inputs.key, inputs.value, *state.pattern);
    state.log_sum_exp = sparse.log_sum_exp;
    outputs.push_back(sparse.output);
  }
  if (!state.dense.empty()) {
    outputs.push_back(sparsity::MaskedAttention(queries[1], inputs.key, inputs.value, state.dense));
  }
  return sparsity::JoinTokens(std::move(outputs));
}

kernels::AttentionGradients AttendBackward(const TaskInputs& inputs, const at::Tensor& output,
                                           const at::Tensor& output_gradient,
                                           const TaskState& state) {
  const auto queries = SplitQueries(inputs.query, state);
  const auto outputs = SplitQueries(output, state);
  const auto upstream = SplitQueries(output_gradient, state);
  kernels::AttentionGradients sparse;
  if (state.pattern) {
    sparse = kernels::SparseAttentionBackward(upstream[0], queries[0], inputs.key, inputs.value,
                                              *state.pattern, {outputs[0], state.log_sum_exp});
  }
  if (state.dense.empty()) return sparse;
  kernels::AttentionGradients all = sparsity::MaskedAttentionBackward(
      upstream[1], queries[1], inputs.key, inputs.value, outputs[1], state.dense, sparse);
  if (state.pattern) all.query = sparsity::JoinTokens({sparse.query, all.query});
  return all;
}

}  // namespace

TaskState TaskRunner::WithSelectionOf(const TaskState& earlier, const BlockCall& call) const {
  TaskState state = {.pattern = earlier.pattern};
  if (std::optional<kernels::SparsePattern>& pattern = state.pattern) {
    pattern->selection = SelectionStore::Restore(earlier.selection, device_);
    pattern->global_mask = GlobalMask(call.sequence, pattern->selection);
    pattern->tail_key = pattern->tail_value = at::Tensor();
  }
  return state;
}

void TaskRunner::Select(const BlockCall& call, const Task& task, const TaskInputs& inputs,
                        const at::Tensor& key_features, TaskState& state) {
  if (state.pattern) return;
  state.pattern =
      Time([&] { return ChoosePattern(*controller_, call, task, inputs, key_features); });
}

at::Tensor TaskRunner::Forward(const BlockCall& call, const Task& task, const TaskInputs& inputs,
                               TaskState& state) {
  const bool dense = task.kind == TaskKind::kDense;
  state.dense = DensePieces(call.sequence, task, inputs.key);
  std::optional<kernels::SparsePattern>& pattern = state.pattern;
  at::Tensor output = Time([&] {
    if (!dense && !pattern) {
      const at::Tensor features =
          controller_->scorer().KeyFeatures({call.block, task.heads}, inputs.key);
      pattern = ChoosePattern(*controller_, call, task, inputs, features);
    }
    return Attend(inputs, state);
  });
  if (pattern) state.selection = store_.Keep(std::exchange(pattern->selection, {}));
  return output;
}

kernels::AttentionGradients TaskRunner::Backward(const TaskInputs& inputs, const at::Tensor& output,
                                                 const at::Tensor& output_gradient,
                                                 TaskState state) {
  if (state.pattern) {
    state.pattern->selection = SelectionStore::Restore(state.selection, device_);
  }
  return Time([&] { return AttendBackward(inputs, output, output_gradient, state); });
}

}  // namespace dsv::attention
