#include "attention/sparsity/measuring/sampled_output.h"

#include <ATen/ATen.h>

#include "attention/sparsity/device.h"
#include "kernels/selection.h"
#include "kernels/tensors.h"

namespace dsv::sparsity {
namespace {

using kernels::kKeyRun;

// Reshapes [..., keys] to [..., runs, kKeyRun]. `lengths` has the number of keys in each segment of
// the attention mask, and each segment's last run is padded with -1.
at::Tensor InRuns(const at::Tensor& of_keys, at::IntArrayRef lengths) {
  std::vector<at::Tensor> parts = of_keys.split_with_sizes(lengths, -1);
  for (at::Tensor& part : parts) {
    part = at::constant_pad_nd(part, {0, -part.size(-1) & (kKeyRun - 1)}, -1);
  }
  return kernels::Concatenate(parts, -1).unflatten(-1, {-1, kKeyRun});
}

}  // namespace

SampledOutput::SampledOutput(const SampledAttention& exact, const Scoring& scoring,
                             const at::Tensor& ranking, const at::Tensor& values,
                             const at::Tensor& tail_gains)
    : values_(values), weights_(exact.probabilities().to(values.scalar_type())) {
  const at::ScalarType wide = exact.probabilities().scalar_type();
  const int64_t keys = values.size(2);
  exact_ = HeadMatmul(weights_.flatten(2, 3), values).to(wide);
  const at::Tensor in_turn = at::arange(keys, ranking.options().dtype(at::kInt));
  ranks_ = at::empty_like(ranking, at::kInt).scatter_(-1, ranking, in_turn.expand_as(ranking));
  if (!tail_gains.defined()) return;

  const kernels::Segments segments = scoring.segments.OrWhole(keys, keys);
  const at::Tensor& order = scoring.groups.key_order;
  gains_ = tail_gains.transpose(1, 2);
  run_ranks_ =
      InRuns(order.defined() ? ranks_.gather(-1, order.to(at::kLong).unsqueeze(2).expand_as(ranks_))
                             : ranks_,
             segments.key_lengths);
  run_lengths_ = (run_ranks_[0][0][0] >= 0).sum(1);
  const auto means_of = [&](const at::Tensor& rows) {
    return kernels::RunMeans(kernels::InOrder(rows, order), kKeyRun, segments.key_lengths).to(wide);
  };
  const at::Tensor queries = exact.scaled_queries().to(wide);
  const at::Tensor run_keys = means_of(exact.keys());
  run_logits_ = queries.matmul(run_keys.mT()) - exact.log_sum_exp() + gains_.narrow(3, 0, 1);
  run_values_ = means_of(values);

  const at::Tensor sample =
      Upload(kernels::SlopeSample(segments, segments.queries[0]), values.device());
  const at::Tensor places =
      order.defined() ? scoring.groups.key_places.index_select(2, sample) : sample.view({1, 1, -1});
  const at::Tensor runs = at::repeat_interleave(run_lengths_, std::optional(keys))
                              .take(places.to(at::kLong))
                              .unsqueeze(3);
  const auto residuals = [&](const at::Tensor& rows, const at::Tensor& means) {
    return rows.index_select(2, sample) - means.take_along_dim(runs, 2);
  };
  first_order_ = queries.matmul(residuals(exact.keys(), run_keys).mT())
                     .matmul(residuals(values, run_values_)) /
                 sample.size(0);
}

SampledOutput::Parts SampledOutput::Attend(const at::Tensor& key_count) const {
  const at::ScalarType wide = exact_.scalar_type();
  const at::Tensor selected =
      weights_.masked_fill((ranks_ >= key_count).unsqueeze(3), 0).flatten(2, 3);
  const at::Tensor sum = HeadMatmul(selected, values_).to(wide);
  const at::Tensor total = selected.sum(-1, true, wide).clamp_min_(1e-30);
  if (!gains_.defined()) return {sum / total};

  const at::Tensor left = (run_ranks_ >= key_count.unsqueeze(-1))
                              .sum(-1, false, wide)
                              .repeat_interleave(QuerySample::kQueriesPerGroup, 2);
  const at::Tensor log_left = (left.clamp_min(1) / run_lengths_).log_();
  const at::Tensor of_runs = run_logits_.addcmul(log_left, gains_.narrow(3, 1, 1)).exp_() * left;
  const at::Tensor of_tail = of_runs.sum(-1, true);
  total.add_(of_tail);
  sum.add_(of_runs.matmul(run_values_)).addcmul_(of_tail * gains_.narrow(3, 2, 1), first_order_);
  return {sum / total, of_runs / total, log_left};
}

at::Tensor SampledOutput::SquaredErrors(const std::vector<int64_t>& key_counts) const {
  // outputs[0] is all zeros, so its squared error is the exact output's squared norm.
  std::vector<at::Tensor> outputs = {at::zeros_like(exact_)};
  for (const at::Tensor& count : Upload(key_counts, exact_.device()).unbind()) {
    outputs.push_back(Attend(count).output);
  }
  return (at::stack(outputs, 2) - exact_.unsqueeze(2)).square().sum(-1).mean(-1);
}

at::Tensor SampledOutput::NormalEquations(const std::vector<int64_t>& key_counts) const {
  const Parts parts = Attend(Upload(key_counts, exact_.device()).view({exact_.size(0), -1, 1, 1}));
  // Returns the first-order change in the output if `shares` is added to the runs' softmax weights
  // and the weights are then normalised again.
  const auto change = [&](const at::Tensor& shares) {
    return shares.matmul(run_values_) +
           shares.sum(-1, true) * (gains_.narrow(3, 2, 1) * first_order_ - parts.output);
  };
  const at::Tensor derivatives =
      at::stack({change(parts.tail_shares), change(parts.tail_shares * parts.log_left),
                 parts.tail_shares.sum(-1, true) * first_order_},
                2)
          .flatten(3)
          .to(at::kDouble);
  const at::Tensor wanted =
      (exact_ - parts.output).flatten(2).unsqueeze(2) + gains_.to(at::kDouble).matmul(derivatives);
  return derivatives.matmul(at::cat({derivatives, wanted}, 2).mT()) /
         exact_.square().sum({2, 3}, true);
}

}  // namespace dsv::sparsity
