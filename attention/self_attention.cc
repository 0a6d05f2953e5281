#include "attention/self_attention.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <bit>
#include <limits>

#include "attention/executor.h"
#include "attention/rebalancer.h"
#include "attention/sparsity/calibration.h"
#include "kernels/tensors.h"

namespace dsv::attention {
namespace {

// All but the dispatcher's threshold, which comes with the calibration.
sparsity::Options SparsityOptions(const SelfAttentionOptions& options, int context_ranks) {
  sparsity::Options model = {.blocks = options.blocks,
                             .heads = options.heads,
                             .head_dim = options.head_dim,
                             .device = options.device,
                             .dtype = options.dtype,
                             .max_tokens = options.max_tokens,
                             .seed = options.seed};
  // Down to half of a rank's share, since a split head's parts may be smaller than a share.
  constexpr int kMostUnionLevels = 8;
  if (context_ranks > 1) {
    model.union_levels =
        std::min<int>(kMostUnionLevels, std::bit_width<unsigned>(context_ranks - 1) + 1);
  }
  return sparsity::ApplySettings(model, options.sparsity.value_or(sparsity::Settings()),
                                 options.steps);
}

// The first rank's costs, on every rank.
layout::Costs AgreeOnCosts(const sparsity::Options& options, const ProcessGroup& all) {
  layout::Costs costs;
  if (all.rank() == 0) costs = sparsity::CachedCosts(options, sparsity::CalibrationFolder());
  const at::Tensor fields = at::from_blob(&costs, {sizeof(costs) / sizeof(double)}, at::kDouble);
  const at::Tensor sums = fields.clone();
  all.SumOnHost(sums, options.device);
  fields.copy_(sums);
  return costs;
}

Calibration Calibrate(const SelfAttentionOptions& options, const ProcessGroup& all,
                      int context_ranks) {
  const sparsity::Options settings = SparsityOptions(options, context_ranks);
  Calibration calibration = options.calibration.value_or(Calibration());
  // A dense model that shares no clip has nothing to dispatch and nothing to plan.
  if (!options.calibration && (options.sparsity || context_ranks > 1)) {
    calibration.costs = AgreeOnCosts(settings, all);
    calibration.dense_above = calibration.costs.BreakEvenDensity(options.max_tokens);
  }
  if (options.sparsity && options.sparsity->contains("dense_above")) {
    calibration.dense_above = settings.dense_above;
  }
  return calibration;
}

std::unique_ptr<sparsity::Controller> MakeController(const SelfAttentionOptions& options,
                                                     double dense_above, int context_ranks) {
  if (!options.sparsity) return nullptr;
  sparsity::Options settings = SparsityOptions(options, context_ranks);
  settings.dense_above = dense_above;
  return std::make_unique<sparsity::Controller>(settings);
}

// The size that groups start at, so that shards stay put when groups are halved.
int64_t ShardUnit(const SelfAttentionOptions& options) {
  return options.sparsity ? SparsityOptions(options, 1).group_size : layout::kDenseGroupSize;
}

int64_t SelectionBytes(at::Device device) {
  const std::optional<int64_t> memory = sparsity::DeviceMemoryBytes(device);
  return memory ? static_cast<int64_t>(*memory * layout::kSelectionMemoryShare)
                : std::numeric_limits<int64_t>::max();
}

void CheckSequence(const Sequence& sequence, const at::Tensor& query) {
  TORCH_CHECK_VALUE(sequence.global_tokens >= 0, "there are ", sequence.global_tokens,
                    " global tokens; there must be at least 0");
  if (!sequence.global_mask.defined()) return;
  kernels::CheckTensor("self-attention", "the global tokens' mask", sequence.global_mask,
                       {query.size(0), sequence.global_tokens}, at::kBool, query.device());
}

}  // namespace

TokenRange ShardOf(const SelfAttentionOptions& options, int64_t tokens, int rank, int ranks) {
  return ShardTokens(rank, ranks, tokens, ShardUnit(options));
}

class SelfAttention::Impl {
 public:
  Impl(const SelfAttentionOptions& settings, ProcessGroup all_ranks, const ProcessGroup& context)
      : options(settings),
        all(std::move(all_ranks)),
        network{.group = context, .device = settings.device},
        calibration(Calibrate(settings, all, context.size())),
        controller(MakeController(settings, calibration.dense_above, context.size())),
        runner(controller.get(), settings.device, SelectionBytes(settings.device)),
        layout(settings.blocks,
               dsv::layout::UlyssesLayout(static_cast<int>(settings.heads), context.size())),
        last_step(settings.device) {
    if (settings.rebalances && controller && context.size() > 1) {
      rebalancer.emplace(*controller, calibration.costs, context);
    }
  }

  int64_t GroupSize() const { return controller ? controller->group_size() : shard_unit; }

  // Ready for the kernels, and out of autograd's sight.
  at::Tensor Checked(const char* name, const at::Tensor& tensor, int64_t batch,
                     int64_t tokens) const {
    const std::array<int64_t, 4> shape = {batch, tokens, options.heads, options.head_dim};
    TORCH_CHECK(tensor.sizes() == at::IntArrayRef(shape) && tensor.scalar_type() == options.dtype,
                "self-attention's ", name, " is ", tensor.scalar_type(), " ", tensor.sizes(),
                "; it must be ", options.dtype, " ", at::IntArrayRef(shape));
    return tensor.stride(3) == 1 ? tensor.detach() : tensor.detach().contiguous();
  }

  LocalInputs Checked(const LocalInputs& inputs, int64_t tokens) const {
    const int64_t batch = inputs.query.size(0);
    return {Checked("query", inputs.query, batch, tokens),
            Checked("key", inputs.key, batch, tokens),
            Checked("value", inputs.value, batch, tokens)};
  }

  // Over the step's clips, on all context-parallel groups.
  double MeanDensity() const {
    const at::Tensor sums = at::tensor({density_sum, head_count});
    if (all.size() > network.group.size()) all.SumOnHost(sums, options.device);
    const double* totals = sums.const_data_ptr<double>();
    return totals[1] > 0 ? totals[0] / totals[1] : 1;
  }

  double ComputeSeconds() {
    sparsity::Stopwatch stopwatch = runner.TakeStopwatch();
    if (all.size() == 1 && !options.device.is_cpu()) std::swap(stopwatch, last_step);
    return stopwatch.Seconds();
  }

  SelfAttentionOptions options;
  int64_t shard_unit = ShardUnit(options);
  ProcessGroup all;
  Network network;
  Calibration calibration;
  std::unique_ptr<sparsity::Controller> controller;  // Null if attention is always dense.
  TaskRunner runner;
  dsv::layout::Layout layout;
  std::optional<Rebalancer> rebalancer;
  bool state_is_new = false;

  int64_t step = 0;
  bool in_step = false;
  double density_sum = 0;  // Over the step's heads and clips.
  double head_count = 0;
  sparsity::Stopwatch last_step;
};

SelfAttention::SelfAttention(const SelfAttentionOptions& options, const ProcessGroup& all,
                             const ProcessGroup& context)
    : impl_(std::make_unique<Impl>(options, all, context)) {}

SelfAttention::~SelfAttention() = default;

TokenRange SelfAttention::LocalTokens(int64_t tokens) const {
  return TokensOfRank(tokens, impl_->network.group.rank());
}

TokenRange SelfAttention::TokensOfRank(int64_t tokens, int rank) const {
  return ShardTokens(rank, impl_->network.group.size(), tokens, impl_->shard_unit);
}

AttentionRecord SelfAttention::Forward(int64_t block, const at::Tensor& query,
                                       const at::Tensor& key, const at::Tensor& value,
                                       const Sequence& sequence, CallOptions call) {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  sparsity::Controller* controller = self.controller.get();
  const int64_t tokens = sequence.tokens();
  const int64_t grid_tokens = sequence.grid.tokens();
  CheckSequence(sequence, query);
  TORCH_CHECK_INDEX(block >= 0 && block < self.options.blocks, "block is ", block,
                    "; the model has ", self.options.blocks);
  const LocalInputs inputs = self.Checked({query, key, value}, LocalTokens(tokens).size());

  std::vector<int64_t> key_counts(self.options.heads, sparsity::kDenseHead);
  if (controller != nullptr && !call.dense) key_counts = controller->KeyCounts(block, grid_tokens);
  Schedule schedule = MakeSchedule(
      self.layout[block], key_counts,
      {.ranks = self.network.group.size(),
       .tokens = tokens,
       .global_tokens = sequence.global_tokens,
       .group_size = self.GroupSize(),
       .shard_unit = self.shard_unit,
       .may_fetch_selectively = controller != nullptr &&
                                controller->options().selector != sparsity::Selector::kFullRank});

  const bool counts = self.in_step && call.observed;
  if (controller != nullptr && counts) {
    const auto clips = static_cast<double>(query.size(0));
    for (const int64_t count : key_counts) {
      self.density_sum += clips * controller->Geometry(grid_tokens).Density(count);
      self.head_count += clips;
    }
    if (controller->observing()) {
      RunObservation(self.network, *controller, {block, sequence}, schedule.shards, inputs);
    }
  }
  self.runner.set_timing(counts);  // Or long sampling would pile up events.
  return RunForward(self.network, self.runner, {block, sequence}, std::move(schedule), inputs);
}

InputGradients SelfAttention::Backward(const AttentionRecord& record, const at::Tensor& query,
                                       const at::Tensor& key, const at::Tensor& value,
                                       const at::Tensor& output_gradient) {
  const at::NoGradGuard no_gradients;
  TORCH_CHECK(record.kept, "self-attention's backward pass got an empty record");
  const int64_t tokens = record.output.size(1);
  return RunBackward(
      impl_->network, impl_->runner, record, impl_->Checked({query, key, value}, tokens),
      impl_->Checked("output gradient", output_gradient, record.output.size(0), tokens));
}

void SelfAttention::BeginStep(int64_t step) {
  Impl& self = *impl_;
  self.step = step;
  self.in_step = true;
  self.density_sum = self.head_count = 0;
  self.network.bytes_sent = 0;
  self.runner.TakeStopwatch();
  if (self.controller) self.controller->BeginStep(step);
}

StepReport SelfAttention::EndStep() {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  self.in_step = false;
  StepReport report = {.compute_seconds = self.ComputeSeconds(),
                       .bytes_sent = self.network.bytes_sent};
  if (!self.controller) return report;

  if (self.controller->sparse()) {
    report.sparse = true;
    report.density = self.MeanDensity();
  }
  for (const at::Tensor& sums : self.controller->StepSums()) self.all.AllReduce(sums).Wait();
  sparsity::StepOutcome outcome = self.controller->EndStep();
  report.predictor_loss = outcome.predictor_loss;
  report.heads_changed = std::exchange(self.state_is_new, false) || outcome.heads_changed;
  if (self.rebalancer) {
    report.rebalanced =
        self.rebalancer->Update(self.step, report.heads_changed, self.layout, outcome.notes);
  }
  report.notes = std::move(outcome.notes);
  report.warnings = std::move(outcome.warnings);
  return report;
}

void SelfAttention::PoolOver(const ProcessGroup& all) { impl_->all = all; }

void SelfAttention::SetLayout(layout::Layout blocks) {
  const SelfAttentionOptions& options = impl_->options;
  TORCH_CHECK_VALUE(std::ssize(blocks) == options.blocks, "the layout has ", blocks.size(),
                    " blocks, but the model has ", options.blocks);
  for (size_t block = 0; block < blocks.size(); ++block) {
    const auto fault = layout::FindFault(blocks[block], static_cast<int>(options.heads),
                                         impl_->network.group.size());
    TORCH_CHECK_VALUE(!fault, "block ", block, " of the layout: ", fault.value_or(""));
  }
  impl_->layout = std::move(blocks);
}

const layout::Layout& SelfAttention::layout() const { return impl_->layout; }

const Calibration& SelfAttention::calibration() const { return impl_->calibration; }

const sparsity::Controller* SelfAttention::controller() const { return impl_->controller.get(); }

std::string SelfAttention::Describe() const {
  const SelfAttentionOptions& options = impl_->options;
  const at::Tensor probe =
      at::empty({1, 1, 256, options.head_dim}, at::device(options.device).dtype(options.dtype));
  std::string dense = c10::str("self-attention on ", sparsity::DeviceName(options.device),
                               "; dense heads: ", sparsity::DenseAttentionPath(probe));
  if (!impl_->controller) return dense;
  const double threshold = calibration().dense_above;
  return c10::str(dense,
                  "; sparse attention: ", kernels::SparseAttentionPath(probe, impl_->GroupSize()),
                  ", in groups of ", impl_->GroupSize(), "; ",
                  threshold >= 1 ? "sparse is forced, whatever it costs"
                                 : c10::str("heads denser than ", threshold, " run dense"));
}

std::map<std::string, at::Tensor> SelfAttention::State() const {
  return impl_->controller ? impl_->controller->State() : sparsity::NamedTensors();
}

void SelfAttention::LoadState(const std::map<std::string, at::Tensor>& state) {
  const at::NoGradGuard no_gradients;
  sparsity::Controller* controller = impl_->controller.get();
  if (controller == nullptr) return;
  controller->LoadState(state.empty() ? sparsity::Controller(controller->options()).State()
                                      : state);
  impl_->state_is_new = true;
}

}  // namespace dsv::attention
