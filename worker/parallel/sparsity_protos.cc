#include "worker/parallel/sparsity_protos.h"

#include <algorithm>
#include <bit>

#include "common/version.h"
#include "sparsity/calibration.h"
#include "sparsity/device.h"

namespace dsv::parallel {
namespace {

sparsity::Selector ToSelector(v1::Selector selector) {
  if (selector == v1::SELECTOR_FULL_RANK) return sparsity::Selector::kFullRank;
  return selector == v1::SELECTOR_WINDOW ? sparsity::Selector::kWindow
                                         : sparsity::Selector::kLowRank;
}

v1::Calibration Calibrate(const SelfAttentionOptions& options, int context_ranks) {
  v1::Calibration calibration;
  calibration.set_device_name(sparsity::DeviceName(options.device));
  // Such a job has nothing to dispatch and nothing to plan.
  if (!options.sparsity && context_ranks == 1) return calibration;

  const sparsity::Costs costs = sparsity::CachedCosts(ToSparsityOptions(options, context_ranks),
                                                      sparsity::CalibrationFolder() / Version());
  calibration.set_dense_seconds_per_pair(costs.dense_seconds_per_pair);
  calibration.set_sparse_seconds_per_pair(costs.sparse_seconds_per_pair);
  calibration.set_selection_seconds_per_pair(costs.selection_seconds_per_pair);
  calibration.set_sparse_seconds_per_query(costs.sparse_seconds_per_query);
  calibration.set_dense_above(costs.BreakEvenDensity(options.max_tokens));
  return calibration;
}

}  // namespace

sparsity::Options ToSparsityOptions(const SelfAttentionOptions& options, int context_ranks) {
  const v1::SparsitySpec spec = options.sparsity.value_or(v1::SparsitySpec());
  sparsity::Options result = {.blocks = options.blocks,
                              .heads = options.heads,
                              .head_dim = options.head_dim,
                              .device = options.device,
                              .dtype = options.dtype,
                              .max_tokens = options.max_tokens,
                              .seed = options.seed,
                              .min_kept_mass = spec.min_kept_mass(),
                              .selector = ToSelector(spec.selector())};
  if (spec.rule() == v1::BUDGET_RULE_MASS) result.rule = sparsity::BudgetRule::kMass;
  if (spec.predictor_loss() == v1::PREDICTOR_LOSS_COSINE) {
    result.predictor_loss = sparsity::PredictorLoss::kCosine;
  }
  if (spec.has_density()) result.density = spec.density();
  if (spec.has_mass()) result.mass = spec.mass();
  if (spec.has_tail()) result.tail = spec.tail();
  if (spec.has_group_size()) {
    result.group_size = spec.group_size();
  } else {
    sparsity::ChooseGroupSize(result);
  }

  sparsity::ChooseSchedule(result, options.steps);
  if (spec.has_min_dense_steps()) {
    result.min_dense_steps = spec.min_dense_steps();
    result.max_dense_steps = std::max(result.max_dense_steps, result.min_dense_steps);
  }
  if (spec.has_max_dense_steps()) result.max_dense_steps = spec.max_dense_steps();
  if (spec.has_ramp_steps()) result.ramp_steps = spec.ramp_steps();

  // Down to half of a rank's share, since a split head's parts may be smaller than a share.
  constexpr int kMostUnionLevels = 8;
  if (context_ranks > 1) {
    result.union_levels =
        std::min<int>(kMostUnionLevels, std::bit_width<unsigned>(context_ranks - 1) + 1);
  }
  return result;
}

v1::Calibration AgreeOnCalibration(const SelfAttentionOptions& options, const ProcessGroup& job,
                                   int context_ranks) {
  v1::Calibration calibration;
  if (options.calibration) {
    calibration = *options.calibration;
  } else {
    if (job.rank() == 0) calibration = Calibrate(options, context_ranks);
    TORCH_CHECK(calibration.ParseFromString(job.BroadcastBytes(calibration.SerializeAsString(), 0)),
                "rank 0 sent a damaged calibration");
  }
  if (options.sparsity && options.sparsity->has_dense_above()) {
    calibration.set_dense_above(options.sparsity->dense_above());
  }
  return calibration;
}

v1::SparsitySnapshot TakeSnapshot(const sparsity::Controller& controller, int64_t step) {
  const sparsity::Options& options = controller.options();
  const sparsity::Profiler& profiler = controller.profiler();
  const int64_t tokens = profiler.tokens() > 0 ? profiler.tokens() : options.max_tokens;
  v1::SparsitySnapshot snapshot;
  snapshot.set_step(step);
  snapshot.set_stage(controller.sparse() ? v1::STAGE_SPARSE : v1::STAGE_DENSE);
  snapshot.set_tokens(tokens);
  snapshot.set_group_size(static_cast<int32_t>(controller.group_size()));
  for (int64_t block = 0; block < options.blocks; ++block) {
    v1::BlockSparsity& heads = *snapshot.add_blocks();
    const std::vector<int64_t> key_counts = controller.KeyCounts(block, tokens);
    for (int64_t index = 0; index < options.heads; ++index) {
      const sparsity::HeadProfile& profile = profiler.heads()[block * options.heads + index];
      v1::HeadSparsity& head = *heads.add_heads();
      head.set_sparsity(profile.sparsity);
      head.set_dense(key_counts[index] == sparsity::kDenseHead);
      head.set_density(controller.Geometry(tokens).Density(key_counts[index]));
      head.set_kept_mass(head.dense() ? 1 : profile.curve.At(head.density()));
      if (!head.dense()) {
        head.mutable_key_unions()->Assign(profile.key_unions.begin(), profile.key_unions.end());
      }
    }
  }
  return snapshot;
}

}  // namespace dsv::parallel
