#include "worker/engine/sparsity_protos.h"

#include <algorithm>
#include <bit>

#include "attention/sparsity/calibration.h"
#include "attention/sparsity/device.h"
#include "common/version.h"

namespace dsv::trainer {
namespace {

sparsity::Selector ToSelector(v1::Selector selector) {
  if (selector == v1::SELECTOR_FULL_RANK) return sparsity::Selector::kFullRank;
  return selector == v1::SELECTOR_WINDOW ? sparsity::Selector::kWindow
                                         : sparsity::Selector::kLowRank;
}

v1::Calibration Calibrate(const JobAttentionOptions& options, int context_ranks) {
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
  calibration.set_sparse_seconds_per_key(costs.sparse_seconds_per_key);
  calibration.set_dense_above(costs.BreakEvenDensity(options.max_tokens));
  return calibration;
}

}  // namespace

sparsity::Options ToSparsityOptions(const JobAttentionOptions& options, int context_ranks) {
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
  sparsity::OpenSettings open = {.steps = options.steps};
  if (spec.has_group_size()) open.group_size = spec.group_size();
  if (spec.has_min_dense_steps()) open.min_dense_steps = spec.min_dense_steps();
  if (spec.has_max_dense_steps()) open.max_dense_steps = spec.max_dense_steps();
  if (spec.has_ramp_steps()) open.ramp_steps = spec.ramp_steps();
  sparsity::ChooseTheRest(result, open);

  // Down to half of a rank's share, since a split head's parts may be smaller than a share.
  constexpr int kMostUnionLevels = 8;
  if (context_ranks > 1) {
    result.union_levels =
        std::min<int>(kMostUnionLevels, std::bit_width<unsigned>(context_ranks - 1) + 1);
  }
  return result;
}

v1::Calibration AgreeOnCalibration(const JobAttentionOptions& options, const ProcessGroup& job,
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
  v1::SparsitySnapshot snapshot;
  snapshot.set_step(step);
  snapshot.set_stage(controller.sparse() ? v1::STAGE_SPARSE : v1::STAGE_DENSE);
  snapshot.set_tokens(controller.TypicalTokens());
  snapshot.set_group_size(static_cast<int32_t>(controller.group_size()));
  int64_t index = 0;
  for (const sparsity::HeadSummary& summary : controller.Summary()) {
    if (index++ % controller.options().heads == 0) snapshot.add_blocks();
    v1::HeadSparsity& head = *snapshot.mutable_blocks()->rbegin()->add_heads();
    head.set_sparsity(summary.sparsity);
    head.set_dense(summary.dense);
    head.set_density(summary.density);
    head.set_kept_mass(summary.kept_mass);
    head.mutable_key_unions()->Assign(summary.key_unions.begin(), summary.key_unions.end());
  }
  return snapshot;
}

}  // namespace dsv::trainer
