#include "attention/self_attention.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <bit>
#include <chrono>
#include <limits>
#include <numeric>

#include "attention/exchange/link_speeds.h"
#include "attention/executor.h"
#include "attention/head_loads.h"
#include "attention/rebalancer.h"
#include "attention/sparsity/measuring/calibration.h"
#include "kernels/tensors.h"

namespace dsv::attention {

struct KeptAttention {
  // Consecutive clips that shared a dispatch.
  struct Part {
    int64_t first_clip;
    int64_t clips;
    std::shared_ptr<const KeptPass> kept;
  };
  std::vector<Part> parts;
};

namespace {

constexpr char kSavedSeconds[] = "saved_seconds";
constexpr char kBandCounts[] = "band_counts";

// Of clips, once for each block; the last is of those without a noise level.
using BandCounts = std::array<double, sparsity::kAnyNoise + 1>;

LocalInputs ClipsOf(const LocalInputs& inputs, int64_t first, int64_t count) {
  return {inputs.query.narrow(0, first, count), inputs.key.narrow(0, first, count),
          inputs.value.narrow(0, first, count)};
}

at::Tensor JoinClips(const std::vector<at::Tensor>& parts) {
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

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
  sparsity::CheckKernelsOnce(settings, sparsity::CalibrationFolder());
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

// Every rank must keep the same rows, though their devices may differ.
int64_t AgreeOnKeptRows(const SelfAttentionOptions& options, const Network& network) {
  const int64_t usual =
      network.nodes().nodes() > 1 ? SelectionBytes(options.device) / options.blocks : 0;
  const at::Tensor allowed = at::zeros({network.group().size()}, at::kLong);
  allowed[network.group().rank()].fill_(options.kept_row_bytes.value_or(usual));
  network.group().SumOnHost(allowed, options.device);
  return allowed.min().item<int64_t>();
}

void CheckSequence(const Sequence& sequence, const at::Tensor& query) {
  TORCH_CHECK_VALUE(sequence.global_tokens >= 0, "there are ", sequence.global_tokens,
                    " global tokens; there must be at least 0");
  TORCH_CHECK_VALUE(
      sequence.noise_levels.empty() || std::ssize(sequence.noise_levels) == query.size(0),
      "there are ", sequence.noise_levels.size(), " noise levels for ", query.size(0), " clips");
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
        network(context, settings.device, settings.nodes),
        kept_row_bytes(AgreeOnKeptRows(settings, network)),
        calibration(Calibrate(settings, all, context.size())),
        controller(MakeController(settings, calibration.dense_above, context.size())),
        runner(controller.get(), settings.device, SelectionBytes(settings.device)),
        plans(network, settings.heads, controller && controller->options().tail),
        layout(settings.blocks,
               dsv::layout::UlyssesLayout(static_cast<int>(settings.heads), context.size())),
        last_step(settings.device) {
    if (context.size() == 1) return;
    const bool rebalances = settings.rebalances && controller;
    if (rebalances || settings.measures_links) links = MeasureLinks(network, all);
    if (rebalances) rebalancer.emplace(*controller, network, calibration.costs, links);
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

  LocalInputs Checked(int64_t block, const LocalInputs& inputs, const Sequence& sequence,
                      TokenRange local) const {
    TORCH_CHECK_INDEX(block >= 0 && block < options.blocks, "block is ", block, "; the model has ",
                      options.blocks);
    TORCH_CHECK_VALUE(inputs.query.dim() == 4 && inputs.query.size(0) > 0,
                      "self-attention's query is ", inputs.query.sizes(),
                      "; it must be [batch, tokens, heads, head_dim], with at least one clip");
    CheckSequence(sequence, inputs.query);
    return Checked(inputs, local.size());
  }

  static int BandOf(const Sequence& sequence, int64_t clip) {
    return sequence.noise_levels.empty() ? sparsity::kAnyNoise
                                         : sparsity::NoiseBand(sequence.noise_levels[clip]);
  }

  std::vector<int64_t> Dispatch(int64_t block, const Sequence& sequence, int64_t clip,
                                CallOptions call) const {
    if (!controller || call.dense) return std::vector<int64_t>(options.heads, sparsity::kDenseHead);
    return controller->KeyCounts(block, sequence.grid.tokens(), BandOf(sequence, clip));
  }

  Schedule ScheduleOf(const BlockCall& call) const {
    return MakeSchedule(
        layout[call.block], call.key_counts,
        {.ranks = network.group().size(),
         .tokens = call.sequence.tokens(),
         .global_tokens = call.sequence.global_tokens,
         .group_size = GroupSize(),
         .shard_unit = shard_unit,
         .groups_by_content = controller && controller->grouping() == sparsity::Grouping::kContent,
         .may_fetch_selectively =
             controller && controller->options().selector != sparsity::Selector::kFullRank});
  }

  void Count(const std::vector<int64_t>& key_counts, int64_t tokens) {
    for (const int64_t count : key_counts) {
      const double density = controller->Geometry(tokens).Density(count);
      density_sum += density;
      head_count += 1;
      if (count == sparsity::kDenseHead) continue;
      saved_in_step += calibration.costs.HeadSeconds(tokens, std::nullopt) -
                       calibration.costs.HeadSeconds(tokens, density);
    }
  }

  // Adds up the step's counts over all context-parallel groups, and returns its mean density.
  double PoolStep() {
    const at::Tensor sums = at::cat(
        {at::tensor({density_sum, head_count, saved_in_step}), at::tensor(step_band_counts)});
    const bool several_groups = all.size() > network.group().size();
    if (several_groups) all.SumOnHost(sums, options.device);
    const double* totals = sums.const_data_ptr<double>();
    const int copies = several_groups ? network.group().size() : 1;
    saved_seconds += totals[2] / copies;
    for (size_t band = 0; band < band_counts.size(); ++band) {
      band_counts[band] += totals[3 + band] / copies;
    }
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
  int64_t kept_row_bytes;
  dsv::layout::Links links;
  Calibration calibration;
  std::unique_ptr<sparsity::Controller> controller;  // Null if attention is always dense.
  TaskRunner runner;
  ExchangePlans plans;
  dsv::layout::Layout layout;
  std::optional<Rebalancer> rebalancer;
  int64_t most_clips = 1;  // In one call of Forward inside a step.
  int64_t most_global_tokens = 0;
  bool state_is_new = false;

  int64_t step = 0;
  bool in_step = false;
  std::chrono::steady_clock::time_point step_began;
  int64_t step_tokens = 0;  // Over the step's blocks and clips.
  BandCounts step_band_counts{};
  BandCounts band_counts{};  // Of the whole job.
  double density_sum = 0;    // Over the step's heads and clips.
  double head_count = 0;
  double saved_in_step = 0;  // Seconds of one device, as is the total.
  double saved_seconds = 0;
  sparsity::Stopwatch last_step;
};

SelfAttention::SelfAttention(const SelfAttentionOptions& options, const ProcessGroup& all,
                             const ProcessGroup& context)
    : impl_(std::make_unique<Impl>(options, all, context)) {}

SelfAttention::~SelfAttention() = default;

TokenRange SelfAttention::LocalTokens(int64_t tokens) const {
  return TokensOfRank(tokens, impl_->network.group().rank());
}

TokenRange SelfAttention::TokensOfRank(int64_t tokens, int rank) const {
  return ShardTokens(rank, impl_->network.group().size(), tokens, impl_->shard_unit);
}

void SelfAttention::Observe(int64_t block, const at::Tensor& query, const at::Tensor& key,
                            const at::Tensor& value, const Sequence& sequence) {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  if (!self.controller || !self.controller->observing()) return;
  std::vector<TokenRange> shards(self.network.group().size());
  for (int rank = 0; rank < std::ssize(shards); ++rank)
    shards[rank] = TokensOfRank(sequence.tokens(), rank);
  RunObservation(
      self.network, *self.controller, {block, sequence}, shards,
      self.Checked(block, {query, key, value}, sequence, LocalTokens(sequence.tokens())));
}

AttentionRecord SelfAttention::Forward(int64_t block, const at::Tensor& query,
                                       const at::Tensor& key, const at::Tensor& value,
                                       const Sequence& sequence, CallOptions call) {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  const LocalInputs inputs =
      self.Checked(block, {query, key, value}, sequence, LocalTokens(sequence.tokens()));
  const bool counts = self.controller && self.in_step && call.observed;
  if (counts) Observe(block, inputs.query, inputs.key, inputs.value, sequence);
  // Outside a step, long sampling would pile up events.
  self.runner.set_timing(self.in_step && call.observed);

  const auto kept = std::make_shared<KeptAttention>();
  const int64_t kept_bytes = self.kept_row_bytes / query.size(0);  // For each clip.
  if (self.in_step) {
    self.most_clips = std::max(self.most_clips, query.size(0));
    self.most_global_tokens = std::max(self.most_global_tokens, sequence.global_tokens);
  }
  std::vector<at::Tensor> outputs;
  for (int64_t first = 0, clips = 0; first < query.size(0); first += clips) {
    BlockCall part = {block,
                      {sequence.grid, sequence.global_tokens},
                      self.Dispatch(block, sequence, first, call)};
    for (clips = 0; first + clips < query.size(0) &&
                    self.Dispatch(block, sequence, first + clips, call) == part.key_counts;
         ++clips) {
      if (!counts) continue;
      self.Count(part.key_counts, sequence.grid.tokens());
      self.step_tokens += sequence.tokens();
      ++self.step_band_counts[Impl::BandOf(sequence, first + clips)];
    }
    if (sequence.global_mask.defined())
      part.sequence.global_mask = sequence.global_mask.narrow(0, first, clips);
    PassRecord pass =
        RunForward(self.network, self.runner, part, self.plans.For(self.ScheduleOf(part), clips),
                   ClipsOf(inputs, first, clips), kept_bytes * clips);
    outputs.push_back(pass.output);
    kept->parts.push_back({first, clips, std::move(pass.kept)});
  }
  return {JoinClips(outputs), kept};
}

InputGradients SelfAttention::Backward(const AttentionRecord& record, const at::Tensor& query,
                                       const at::Tensor& key, const at::Tensor& value,
                                       const at::Tensor& output_gradient) {
  const at::NoGradGuard no_gradients;
  TORCH_CHECK(record.kept, "self-attention's backward pass got an empty record");
  const int64_t tokens = record.output.size(1);
  const LocalInputs inputs = impl_->Checked({query, key, value}, tokens);
  const at::Tensor upstream =
      impl_->Checked("output gradient", output_gradient, record.output.size(0), tokens);
  std::array<std::vector<at::Tensor>, 3> gradients;
  for (const auto& [first, clips, kept] : record.kept->parts) {
    const InputGradients part =
        RunBackward(impl_->network, impl_->runner, {record.output.narrow(0, first, clips), kept},
                    ClipsOf(inputs, first, clips), upstream.narrow(0, first, clips));
    gradients[0].push_back(part.query);
    gradients[1].push_back(part.key);
    gradients[2].push_back(part.value);
  }
  return {JoinClips(gradients[0]), JoinClips(gradients[1]), JoinClips(gradients[2])};
}

void SelfAttention::BeginStep(int64_t step) {
  Impl& self = *impl_;
  self.step = step;
  self.in_step = true;
  self.density_sum = self.head_count = self.saved_in_step = 0;
  self.step_began = std::chrono::steady_clock::now();
  self.step_tokens = 0;
  self.step_band_counts = {};
  self.network.TakeTraffic();
  self.runner.TakeStopwatch();
  if (self.controller) self.controller->BeginStep(step);
}

StepReport SelfAttention::EndStep() {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  self.in_step = false;
  const Traffic traffic = self.network.TakeTraffic();
  StepReport report = {.compute_seconds = self.ComputeSeconds(),
                       .bytes_sent = traffic.bytes,
                       .bytes_between_nodes = traffic.bytes_between_nodes};
  if (!self.controller) return report;

  report.sparse = self.controller->sparse();
  report.density = self.PoolStep();
  report.seconds_saved = self.saved_seconds / self.all.size();
  for (const at::Tensor& sums : self.controller->StepSums()) self.all.AllReduce(sums).Wait();
  sparsity::StepOutcome outcome = self.controller->EndStep();
  report.predictor_loss = outcome.predictor_loss;
  if (report.sparse) report.error = self.controller->error();
  report.heads_changed = std::exchange(self.state_is_new, false) || outcome.heads_changed;
  if (self.rebalancer) {
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - self.step_began;
    const layout::StepRecord record = {.sparse = report.sparse,
                                       .density = report.density,
                                       .tokens = self.step_tokens,
                                       .seconds = took.count(),
                                       .rank_seconds = {report.compute_seconds}};
    report.rebalanced =
        self.rebalancer->Update({self.step, record, report.heads_changed, Shape(), BandShares()},
                                self.layout, outcome.notes);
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
                                         impl_->network.group().size());
    TORCH_CHECK_VALUE(!fault, "block ", block, " of the layout: ", fault.value_or(""));
  }
  impl_->layout = std::move(blocks);
}

const layout::Layout& SelfAttention::layout() const { return impl_->layout; }

const Calibration& SelfAttention::calibration() const { return impl_->calibration; }

const layout::Links& SelfAttention::links() const { return impl_->links; }

layout::AttentionShape SelfAttention::Shape() const {
  layout::AttentionShape shape = ShapeOf(impl_->options, controller());
  shape.global_tokens = impl_->most_global_tokens;
  shape.clips = static_cast<int>(impl_->most_clips);
  shape.kept_row_bytes = static_cast<double>(impl_->kept_row_bytes);
  return shape;
}

std::vector<double> SelfAttention::BandShares() const {
  const auto& counts = impl_->band_counts;
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  if (total == 0 || counts[sparsity::kAnyNoise] > 0) return {};
  std::vector<double> shares(sparsity::kNoiseBands);
  for (size_t band = 0; band < shares.size(); ++band) shares[band] = counts[band] / total;
  return shares;
}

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
                  ", in groups of ", impl_->GroupSize(),
                  impl_->controller->grouping() == sparsity::Grouping::kContent ? " by content; "
                                                                                : " by position; ",
                  threshold >= 1 ? "sparse is forced, whatever it costs"
                                 : c10::str("heads denser than ", threshold, " run dense"));
}

std::map<std::string, at::Tensor> SelfAttention::State() const {
  if (!impl_->controller) return {};
  sparsity::NamedTensors state = impl_->controller->State();
  state[kSavedSeconds] = at::tensor({impl_->saved_seconds});
  state[kBandCounts] = at::tensor(impl_->band_counts);
  return state;
}

void SelfAttention::LoadState(const std::map<std::string, at::Tensor>& state) {
  const at::NoGradGuard no_gradients;
  sparsity::Controller* controller = impl_->controller.get();
  if (controller == nullptr) return;
  controller->LoadState(state.empty() ? sparsity::Controller(controller->options()).State()
                                      : state);
  impl_->saved_seconds = state.contains(kSavedSeconds) ? state.at(kSavedSeconds).item<double>() : 0;
  BandCounts& counts = impl_->band_counts = {};
  if (state.contains(kBandCounts)) {
    at::from_blob(counts.data(), {std::ssize(counts)}, at::kDouble).copy_(state.at(kBandCounts));
  }
  impl_->state_is_new = true;
}

}  // namespace dsv::attention
