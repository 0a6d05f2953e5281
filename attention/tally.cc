#include "attention/tally.h"

#include <ATen/ATen.h>

#include <numeric>

namespace dsv::attention {

void Tally::Add(const sparsity::Controller& controller, const layout::Costs& costs,
                std::span<const int64_t> key_counts, int64_t tokens, int band) {
  // With `exact_forward`, a sparse head runs a dense forward pass on top of its sparse forward and
  // backward passes. Dense attention has two matrix products forward and five backward, so only 5/7
  // of its time is avoided.
  const double share_saved = controller.exact_forward() ? 5.0 / 7 : 1;
  ++step_[kFirstBand + band];
  for (const int64_t count : key_counts) {
    const double density = controller.Geometry(tokens).Density(count);
    step_[kDensities] += density;
    ++step_[kHeads];
    if (count == sparsity::kDenseHead) continue;
    step_[kSavedSeconds] +=
        share_saved * costs.HeadSeconds(tokens, std::nullopt) - costs.HeadSeconds(tokens, density);
  }
}

double Tally::EndStep(const ProcessGroup& all, int context_ranks, at::Device device) {
  const at::Tensor sums = at::tensor(step_);
  if (all.size() > context_ranks) {
    all.SumOnHost(sums, device);
    // Every rank of a context-parallel group has counted the same clips.
    sums.div_(context_ranks);
  }
  const double* totals = sums.const_data_ptr<double>();
  for (size_t count = 0; count < run_.size(); ++count) run_[count] += totals[count];
  return totals[kHeads] > 0 ? totals[kDensities] / totals[kHeads] : 1;
}

std::vector<double> Tally::BandShares() const {
  const double total = std::reduce(run_.begin() + kFirstBand, run_.end());
  if (total == 0 || run_.back() > 0) return {};
  std::vector<double> shares(run_.begin() + kFirstBand, run_.end() - 1);
  for (double& share : shares) share /= total;
  return shares;
}

sparsity::NamedTensors Tally::State() const {
  return {{"saved_seconds", at::tensor({saved_seconds()})},
          {"band_counts", at::tensor(run_).slice(0, kFirstBand).clone()}};
}

void Tally::LoadState(const sparsity::NamedTensors& state) {
  run_ = {};
  const at::Tensor counts = at::from_blob(run_.data(), {std::ssize(run_)}, at::kDouble);
  if (state.contains("saved_seconds"))
    run_[kSavedSeconds] = state.at("saved_seconds").item<double>();
  if (state.contains("band_counts")) counts.slice(0, kFirstBand).copy_(state.at("band_counts"));
}

}  // namespace dsv::attention
