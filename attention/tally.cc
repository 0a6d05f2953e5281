#include "attention/tally.h"

#include <ATen/ATen.h>

#include <numeric>

namespace dsv::attention {

void Tally::Add(const sparsity::Controller& controller, const layout::Costs& costs,
                std::span<const int64_t> key_counts, const mask::Mask& video,
                std::span<const double> noise_levels) {
  // With `exact_forward`, the dense forward pass still runs. Dense attention has two matrix
  // products forward and five backward, so only 5/7 of dense attention's time is avoided.
  const double share_saved = controller.exact_forward() ? 5.0 / 7 : 1;
  const int64_t heads = controller.options().heads;
  const auto pairs = static_cast<double>(video.Pairs());
  step_[kHeads] += static_cast<double>(heads);
  for (int64_t index = 0; index < video.size(); ++index) {
    const mask::Segment& segment = video[index];
    if (segment.visible.empty()) continue;
    const double share = static_cast<double>(segment.Pairs()) / pairs;
    const sparsity::KeyGeometry geometry = controller.Geometry(video, segment);
    // HeadSeconds assumes as many queries as keys, so its result is scaled by queries / keys.
    const double of_square = static_cast<double>(segment.tokens.size()) / geometry.tokens;
    step_[kFirstBand + sparsity::BandOf(noise_levels, index)] += share;
    for (const int64_t count : key_counts.first(heads)) {
      const double density = geometry.Density(count);
      step_[kSparsities] += share * (1 - density);
      if (count == sparsity::kDenseHead) continue;
      step_[kSavedSeconds] +=
          of_square * (share_saved * costs.HeadSeconds(geometry.tokens, std::nullopt) -
                       costs.HeadSeconds(geometry.tokens, density));
    }
    key_counts = key_counts.subspan(heads);
  }
}

double Tally::EndStep(const ProcessGroup& all, int context_ranks, at::Device device) {
  const at::Tensor sums = at::tensor(step_);
  if (all.size() > context_ranks) {
    all.SumOnHost(sums, device);
    // Every rank of a context-parallel group counted the same clips, so remove the duplicates.
    sums.div_(context_ranks);
  }
  const double* totals = sums.const_data_ptr<double>();
  for (size_t count = 0; count < run_.size(); ++count) run_[count] += totals[count];
  return totals[kHeads] > 0 ? 1 - totals[kSparsities] / totals[kHeads] : 1;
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
