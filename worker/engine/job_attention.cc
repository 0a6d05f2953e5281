#include "worker/engine/job_attention.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <limits>

#include "attention/executor.h"
#include "common/layout.h"
#include "worker/engine/sparsity_protos.h"

namespace dsv::trainer {
namespace {

// Dense heads have no groups; ranks then share tokens out in runs of this many.
constexpr int64_t kDenseGroupSize = 32;

std::unique_ptr<sparsity::Controller> MakeController(const JobAttentionOptions& options,
                                                     const v1::Calibration& calibration,
                                                     int context_ranks) {
  if (!options.sparsity) return nullptr;
  sparsity::Options settings = ToSparsityOptions(options, context_ranks);
  settings.dense_above = calibration.dense_above();
  return std::make_unique<sparsity::Controller>(settings);
}

int64_t SelectionBytes(at::Device device) {
  const std::optional<int64_t> memory = sparsity::DeviceMemoryBytes(device);
  return memory ? *memory / 16 : std::numeric_limits<int64_t>::max();
}

}  // namespace

class JobAttention::Impl {
 public:
  Impl(const JobAttentionOptions& settings, ProcessGroup all_ranks, const ProcessGroup& context)
      : options(settings),
        job(std::move(all_ranks)),
        network{.group = context, .device = settings.device},
        calibration(AgreeOnCalibration(settings, job, context.size())),
        controller(MakeController(settings, calibration, context.size())),
        runner(controller.get(), settings.device, SelectionBytes(settings.device)),
        layout(InitialLayout(settings.layout_policy, Shape())),
        last_step(settings.device) {}

  LayoutShape Shape() const {
    return {static_cast<int>(options.blocks), static_cast<int>(options.heads),
            network.group.size()};
  }

  int64_t GroupSize() const { return controller ? controller->group_size() : kDenseGroupSize; }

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
    if (job.size() > network.group.size()) job.AllReduce(sums).Wait();
    const double* totals = sums.const_data_ptr<double>();
    return totals[1] > 0 ? totals[0] / totals[1] : 1;
  }

  double ComputeSeconds() {
    sparsity::Stopwatch stopwatch = runner.TakeStopwatch();
    if (job.size() == 1 && !options.device.is_cpu()) std::swap(stopwatch, last_step);
    return stopwatch.Seconds();
  }

  JobAttentionOptions options;
  ProcessGroup job;
  Network network;
  v1::Calibration calibration;
  std::unique_ptr<sparsity::Controller> controller;  // Null in a dense job.
  TaskRunner runner;
  v1::Layout layout;
  bool snapshot_due = false;

  int64_t step = 0;
  bool in_step = false;
  double density_sum = 0;  // Over the step's heads and clips.
  double head_count = 0;
  sparsity::Stopwatch last_step;
};

JobAttention::JobAttention(const JobAttentionOptions& options, const ProcessGroup& job,
                           const ProcessGroup& context)
    : impl_(std::make_unique<Impl>(options, job, context)) {}

JobAttention::~JobAttention() = default;

TokenRange JobAttention::LocalTokens(int64_t tokens) const {
  return TokensOfRank(tokens, impl_->network.group.rank());
}

TokenRange JobAttention::TokensOfRank(int64_t tokens, int rank) const {
  return ShardTokens(rank, impl_->network.group.size(), tokens, impl_->GroupSize());
}

AttentionRecord JobAttention::Forward(int64_t block, const at::Tensor& query, const at::Tensor& key,
                                      const at::Tensor& value, const sparsity::TokenGrid& grid) {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  sparsity::Controller* controller = self.controller.get();
  const int64_t tokens = grid.tokens();
  TORCH_CHECK_INDEX(block >= 0 && block < self.options.blocks, "block is ", block,
                    "; the model has ", self.options.blocks);
  const LocalInputs inputs = self.Checked({query, key, value}, LocalTokens(tokens).size());

  std::vector<int64_t> key_counts(self.options.heads, sparsity::kDenseHead);
  if (controller != nullptr) key_counts = controller->KeyCounts(block, tokens);
  Schedule schedule = MakeSchedule(
      self.layout.blocks(static_cast<int>(block)), key_counts,
      {.ranks = self.network.group.size(),
       .tokens = tokens,
       .group_size = self.GroupSize(),
       .may_fetch_selectively = controller != nullptr &&
                                controller->options().selector != sparsity::Selector::kFullRank});

  const BlockCall call = {block, grid};
  if (controller != nullptr && self.in_step) {
    const auto clips = static_cast<double>(query.size(0));
    for (const int64_t count : key_counts) {
      self.density_sum += clips * controller->Geometry(tokens).Density(count);
      self.head_count += clips;
    }
    if (controller->observing()) {
      RunObservation(self.network, *controller, call, schedule.shards, inputs);
    }
  }
  AttentionRecord record = RunForward(self.network, self.runner, call, std::move(schedule), inputs);
  if (!self.in_step) self.runner.TakeStopwatch();  // Or long sampling would pile up its events.
  return record;
}

InputGradients JobAttention::Backward(const AttentionRecord& record, const at::Tensor& query,
                                      const at::Tensor& key, const at::Tensor& value,
                                      const at::Tensor& output_gradient) {
  const at::NoGradGuard no_gradients;
  TORCH_CHECK(record.kept, "self-attention's backward pass got an empty record");
  const int64_t tokens = record.output.size(1);
  return RunBackward(
      impl_->network, impl_->runner, record, impl_->Checked({query, key, value}, tokens),
      impl_->Checked("output gradient", output_gradient, record.output.size(0), tokens));
}

void JobAttention::BeginStep(int64_t step) {
  Impl& self = *impl_;
  self.step = step;
  self.in_step = true;
  self.density_sum = self.head_count = 0;
  self.network.bytes_sent = 0;
  self.runner.TakeStopwatch();
  if (self.controller) self.controller->BeginStep(step);
}

AttentionReport JobAttention::EndStep() {
  const at::NoGradGuard no_gradients;
  Impl& self = *impl_;
  self.in_step = false;
  AttentionReport report = {.compute_seconds = self.ComputeSeconds(),
                            .bytes_sent = self.network.bytes_sent};
  if (!self.controller) return report;

  if (self.controller->sparse()) {
    report.stage = v1::STAGE_SPARSE;
    report.density = self.MeanDensity();
  }
  for (const at::Tensor& sums : self.controller->StepSums()) self.job.AllReduce(sums).Wait();
  sparsity::StepOutcome outcome = self.controller->EndStep();
  report.predictor_loss = outcome.predictor_loss;
  if (std::exchange(self.snapshot_due, false) || outcome.heads_changed) {
    report.snapshot = TakeSnapshot(*self.controller, self.step);
  }
  report.notes = std::move(outcome.notes);
  report.warnings = std::move(outcome.warnings);
  return report;
}

absl::Status JobAttention::SetLayout(const v1::Layout& layout) {
  if (layout.version() <= layout_version()) {
    return absl::FailedPreconditionError(
        c10::str("layout ", layout.version(), " is stale: the job runs on ", layout_version()));
  }
  absl::Status status = ValidateLayout(layout, impl_->Shape());
  if (status.ok()) impl_->layout = layout;
  return status;
}

int64_t JobAttention::layout_version() const { return impl_->layout.version(); }

const v1::Calibration& JobAttention::calibration() const { return impl_->calibration; }

std::string JobAttention::Describe() const {
  const JobAttentionOptions& options = impl_->options;
  const at::Tensor probe =
      at::empty({1, 1, 256, options.head_dim}, at::device(options.device).dtype(options.dtype));
  std::string dense = c10::str("self-attention on ", calibration().device_name(),
                               "; dense heads: ", sparsity::DenseAttentionPath(probe));
  if (!impl_->controller) return dense;
  const double threshold = calibration().dense_above();
  return c10::str(dense,
                  "; sparse attention: ", kernels::SparseAttentionPath(probe, impl_->GroupSize()),
                  ", in groups of ", impl_->GroupSize(), "; ",
                  threshold >= 1 ? "sparse is forced, whatever it costs"
                                 : c10::str("heads denser than ", threshold, " run dense"));
}

std::map<std::string, at::Tensor> JobAttention::State() const {
  return impl_->controller ? impl_->controller->State() : sparsity::NamedTensors();
}

void JobAttention::LoadState(const std::map<std::string, at::Tensor>& state) {
  const at::NoGradGuard no_gradients;
  sparsity::Controller* controller = impl_->controller.get();
  if (controller == nullptr) return;
  controller->LoadState(state.empty() ? sparsity::Controller(controller->options()).State()
                                      : state);
  impl_->snapshot_due = true;
}

}  // namespace dsv::trainer
