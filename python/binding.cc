// Exposes the attention library as torch.classes.dsv.SelfAttention, for dsv/attention/engine.py.
// attention/self_attention.h documents the methods.

#include "python/binding.h"

#include <ATen/ATen.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <tuple>
#include <utility>
#include <vector>

#include "attention/head_loads.h"
#include "attention/self_attention.h"
#include "attention/sparsity/controller.h"
#include "attention/sparsity/measuring/gradient_sketch.h"

namespace dsv::attention {
namespace {

using Sizes = c10::Dict<std::string, int64_t>;
using Settings = c10::Dict<std::string, std::string>;
using Figures = c10::Dict<std::string, double>;
using Tensors = c10::Dict<std::string, at::Tensor>;
using Rows = std::vector<std::vector<double>>;
using Group = std::optional<c10::intrusive_ptr<c10d::ProcessGroup>>;

SelfAttentionOptions ToOptions(const Sizes& sizes, const Settings& settings, at::Device device) {
  sparsity::Settings named;
  for (const auto& entry : settings) named[entry.key()] = entry.value();
  return {.blocks = sizes.at("blocks"),
          .heads = sizes.at("heads"),
          .head_dim = sizes.at("head_dim"),
          .device = device,
          .sparsity = std::move(named),
          .seed = static_cast<uint64_t>(sizes.at("seed")),
          .steps = sizes.at("steps"),
          .max_tokens = sizes.at("max_tokens"),
          .rebalances = !sizes.contains("follows_coordinator"),
          .measures_links = true};
}

ProcessGroup ToGroup(const Group& group) { return group ? ProcessGroup(**group) : ProcessGroup(); }

std::vector<double> ToNumbers(const at::Tensor& tensor) {
  const at::Tensor numbers = tensor.to(at::kCPU, at::kDouble).contiguous();
  return {numbers.const_data_ptr<double>(), numbers.const_data_ptr<double>() + numbers.numel()};
}

// Holds what a backward pass needs, except for the output, which autograd saves itself.
class RecordClass : public torch::CustomClassHolder {
 public:
  RecordClass(std::shared_ptr<SelfAttention> attention, std::shared_ptr<const KeptAttention> kept)
      : attention_(std::move(attention)), kept_(std::move(kept)) {}

  std::vector<at::Tensor> Backward(const at::Tensor& output, const at::Tensor& query,
                                   const at::Tensor& key, const at::Tensor& value,
                                   const at::Tensor& output_gradient) {
    const PlainModes modes;
    const InputGradients gradients =
        attention_->Backward({output.detach(), kept_}, query, key, value, output_gradient);
    return {gradients.query, gradients.key, gradients.value};
  }

  const std::shared_ptr<const KeptAttention>& kept() const { return kept_; }

 private:
  std::shared_ptr<SelfAttention> attention_;
  std::shared_ptr<const KeptAttention> kept_;
};

class SelfAttentionClass : public torch::CustomClassHolder {
 public:
  // `like` gives the device and the dtype. All the ranks of `all` use its first rank's kernel
  // timings. Pass false for `times_kernels` if the instance only holds a state.
  SelfAttentionClass(const Sizes& sizes, const Settings& settings, const at::Tensor& like,
                     const Group& all, const Group& context, bool times_kernels) {
    const PlainModes modes;
    SelfAttentionOptions options = ToOptions(sizes, settings, like.device());
    options.dtype = like.scalar_type();
    if (!times_kernels) options.calibration.emplace();
    attention_ = std::make_shared<SelfAttention>(options, ToGroup(all), ToGroup(context));
  }

  static at::Tensor TokenOrder(const std::vector<int64_t>& sizes) {
    const PlainModes modes;
    return sparsity::TokenOrder(ToSequence(sizes).video);
  }

  static std::vector<int64_t> ShardSizes(const Sizes& sizes, const Settings& settings,
                                         at::Device device, int64_t tokens, int64_t ranks) {
    const SelfAttentionOptions options = ToOptions(sizes, settings, device);
    std::vector<int64_t> counts(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      counts[rank] = ShardOf(options, tokens, rank, static_cast<int>(ranks)).size();
    }
    return counts;
  }

  std::tuple<at::Tensor, c10::intrusive_ptr<RecordClass>> Forward(
      int64_t block, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
      const std::vector<int64_t>& sizes, const std::optional<at::Tensor>& global_mask,
      const std::optional<at::Tensor>& noise_level, bool observed, bool dense, bool trial,
      const std::optional<c10::intrusive_ptr<RecordClass>>& paired,
      const std::vector<int64_t>& same_as) {
    const PlainModes modes;
    Sequence sequence = ToSequence(sizes);
    sequence.global_mask = global_mask.value_or(at::Tensor());
    if (noise_level) {
      sequence.noise_levels = LevelsOfSegments(*noise_level, sequence.video, query.size(0));
    }
    AttentionRecord record = attention_->Forward(
        block, query, key, value, sequence,
        {observed, dense, trial, paired ? (*paired)->kept() : nullptr, same_as});
    return {std::move(record.output),
            c10::make_intrusive<RecordClass>(attention_, std::move(record.kept))};
  }

  void Observe(int64_t block, const at::Tensor& query, const at::Tensor& key,
               const at::Tensor& value, const std::vector<int64_t>& sizes) {
    const PlainModes modes;
    attention_->Observe(block, query, key, value, ToSequence(sizes));
  }

  SelfAttention& attention() { return *attention_; }

  bool CheckIsDue() const { return attention_->CheckIsDue(); }
  std::optional<double> AddCheck(double cosine, const Group& all) {
    const PlainModes modes;
    attention_->SetWorldGroup(ToGroup(all));
    return attention_->AddCheck(cosine);
  }
  static at::Tensor SketchGradient(const std::vector<at::Tensor>& gradients) {
    const PlainModes modes;
    return sparsity::SketchGradient(gradients);
  }
  bool ExactForward() const { return attention_->controller()->exact_forward(); }
  void RequireExactForward() { attention_->RequireExactForward(); }

  void BeginStep(int64_t step) { attention_->BeginStep(step); }

  // Returns the step's metrics, keyed by the fields of Python's StepReport; whether work was
  // rebalanced; the notes; and the warnings.
  std::tuple<Figures, bool, std::vector<std::string>, std::vector<std::string>> EndStep(
      const Group& all) {
    const PlainModes modes;
    attention_->SetWorldGroup(ToGroup(all));
    StepReport report = attention_->EndStep();
    Figures figures;
    if (report.predictor_loss && attention_->controller()->profiler().tokens() > 0) {
      figures.insert("predictor_loss", *report.predictor_loss);
    }
    if (report.error) figures.insert("error", *report.error);
    figures.insert("seconds_saved", report.seconds_saved);
    figures.insert("compute_seconds", report.compute_seconds);
    if (report.sparse) figures.insert("last_density", report.density);
    heads_version_ += report.heads_changed;
    return {figures, report.rebalanced, std::move(report.notes), std::move(report.warnings)};
  }

  bool Sparse() const { return attention_->controller()->sparse(); }
  double DenseAbove() const { return attention_->calibration().dense_above; }

  // Returns a row for each head of each block, with the fields of Python's HeadReport in order.
  std::vector<std::vector<double>> Heads() const {
    std::vector<std::vector<double>> heads;
    for (const sparsity::HeadSummary& head :
         attention_->controller()->Summary(attention_->BandShares())) {
      heads.push_back({head.sparsity, head.density, head.kept_mass, head.error});
    }
    return heads;
  }

  // This rises whenever the heads' statistics change.
  int64_t HeadsVersion() const { return heads_version_; }

  // Returns each head's HeadSummary::key_unions, each head's density in each range of noise levels,
  // and the fraction of the clips in each range.
  std::tuple<Rows, Rows, std::vector<double>> HeadDetails() const {
    const std::vector<double> shares = attention_->BandShares();
    Rows unions;
    Rows band_densities;
    for (const sparsity::HeadSummary& head : attention_->controller()->Summary(shares)) {
      unions.push_back(head.key_unions);
    }
    for (const layout::BlockLoad& block : LoadsOf(*attention_->controller(), shares).blocks) {
      for (const layout::HeadLoad& head : block) band_densities.push_back(head.band_densities);
    }
    return {std::move(unions), std::move(band_densities), shares};
  }

  // Returns the planner's inputs, keyed by the field names in statistics.proto.
  Figures Describe() const {
    const layout::AttentionShape shape = attention_->Shape();
    const layout::Costs& costs = attention_->calibration().costs;
    const layout::Links& links = attention_->links();
    Figures figures;
    const auto add = [&](const char* name, double value) { figures.insert(name, value); };
    add("heads", shape.heads);
    add("key_heads", static_cast<double>(shape.heads) / shape.heads_per_key);
    add("head_dim", shape.head_dim);
    add("element_bytes", shape.element_bytes);
    add("tokens", shape.tokens);
    add("max_tokens", shape.max_tokens);
    add("global_tokens", shape.global_tokens);
    add("clips", shape.clips);
    add("group_size", shape.group_size);
    add("groups_by_content", shape.groups_by_content);
    add("selection_channels", shape.selection_channels);
    add("may_fetch_selectively", shape.may_fetch_selectively);
    add("kept_row_bytes", shape.kept_row_bytes);
    add("dense_seconds_per_pair", costs.dense_seconds_per_pair);
    add("sparse_seconds_per_pair", costs.sparse_seconds_per_pair);
    add("selection_seconds_per_pair", costs.selection_seconds_per_pair);
    add("sparse_seconds_per_query", costs.sparse_seconds_per_query);
    add("sparse_seconds_per_key", costs.sparse_seconds_per_key);
    add("dense_above", attention_->calibration().dense_above);
    add("intra_node_bytes_per_second", links.intra_node_bytes_per_second);
    add("inter_node_bytes_per_second", links.inter_node_bytes_per_second);
    add("latency_seconds", links.latency_seconds);
    return figures;
  }

  // Returns a row for each token range of the attention mask: its number of tokens, and then the
  // begin and end of each key range that it sees. The result is empty if there is no mask.
  std::vector<std::vector<int64_t>> Segments() const {
    std::vector<std::vector<int64_t>> rows;
    const std::optional<mask::Mask> video = attention_->Shape().video_mask;
    if (!video) return rows;
    for (const mask::Segment& segment : video->segments()) {
      std::vector<int64_t>& row = rows.emplace_back(1, segment.tokens.size());
      for (const TokenRange& keys : segment.visible) row.insert(row.end(), {keys.begin, keys.end});
    }
    return rows;
  }

  // Each block has a row for each work item, in the order of the fields of layout::WorkItem.
  void SetLayout(const std::vector<Rows>& blocks) {
    layout::Layout items(blocks.size());
    for (size_t block = 0; block < blocks.size(); ++block) {
      for (const std::vector<double>& row : blocks[block]) {
        items[block].push_back({static_cast<int>(row.at(0)), static_cast<int>(row.at(1)), row.at(2),
                                row.at(3), row.at(4) != 0});
      }
    }
    attention_->SetLayout(std::move(items));
  }

  Tensors State() const {
    const PlainModes modes;
    Tensors state;
    for (const auto& [name, tensor] : attention_->State()) state.insert(name, tensor);
    return state;
  }

  void LoadState(const Tensors& tensors) {
    const PlainModes modes;
    sparsity::NamedTensors state;
    for (const auto& entry : tensors) state[entry.key()] = entry.value();
    attention_->LoadState(state);
  }

 private:
  std::shared_ptr<SelfAttention> attention_;
  int64_t heads_version_ = 0;
};

}  // namespace

Sequence ToSequence(const std::vector<int64_t>& numbers) {
  enum Field { kBefore, kAfter, kWindow, kSink, kTeacherForcing, kChunks, kFields };
  const size_t first_grid = kFields + numbers.at(kChunks);
  std::vector<mask::TokenGrid> clips;
  for (size_t at = first_grid; at < numbers.size(); at += 3) {
    clips.push_back({numbers[at], numbers.at(at + 1), numbers.at(at + 2)});
  }
  mask::Causality causality = {.sink_frames = numbers[kSink],
                               .teacher_forcing = numbers[kTeacherForcing] != 0};
  for (size_t at = kFields; at < first_grid; ++at) causality.chunk_frames.push_back(numbers.at(at));
  if (numbers[kWindow] >= 0) causality.window_frames = numbers[kWindow];
  return {{clips, causality}, numbers[kBefore] + numbers[kAfter]};
}

std::vector<double> LevelsOfSegments(const at::Tensor& levels, const mask::Mask& video,
                                     int64_t batch) {
  int64_t frames = 0;
  for (const mask::Segment& segment : video.segments()) frames += segment.grid.frames;
  const std::vector<double> of_frames = ToNumbers(levels.expand({batch, frames}));
  std::vector<double> means;
  for (auto first = of_frames.begin(); first != of_frames.end();) {
    const int64_t count = video[std::ssize(means) % video.size()].grid.frames;
    // Averaging differences is exact for equal levels, so they stay in their noise range.
    double excess = 0;
    for (const double level : std::span(first, count)) excess += level - *first;
    means.push_back(*first + excess / static_cast<double>(count));
    first += count;
  }
  return means;
}

SelfAttention& AttentionOf(const c10::IValue& instance) {
  return instance.toCustomClass<SelfAttentionClass>()->attention();
}

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.class_<RecordClass>("AttentionRecord").def("backward", &RecordClass::Backward);
  library.class_<SelfAttentionClass>("SelfAttention")
      .def(torch::init<Sizes, Settings, at::Tensor, Group, Group, bool>())
      .def_static("token_order", &SelfAttentionClass::TokenOrder)
      .def_static("shard_sizes", &SelfAttentionClass::ShardSizes)
      .def("forward", &SelfAttentionClass::Forward)
      .def("observe", &SelfAttentionClass::Observe)
      .def("check_is_due", &SelfAttentionClass::CheckIsDue)
      .def("add_check", &SelfAttentionClass::AddCheck)
      .def_static("sketch_gradient", &SelfAttentionClass::SketchGradient)
      .def("exact_forward", &SelfAttentionClass::ExactForward)
      .def("require_exact_forward", &SelfAttentionClass::RequireExactForward)
      .def("begin_step", &SelfAttentionClass::BeginStep)
      .def("end_step", &SelfAttentionClass::EndStep)
      .def("sparse", &SelfAttentionClass::Sparse)
      .def("dense_above", &SelfAttentionClass::DenseAbove)
      .def("heads", &SelfAttentionClass::Heads)
      .def("heads_version", &SelfAttentionClass::HeadsVersion)
      .def("head_details", &SelfAttentionClass::HeadDetails)
      .def("describe", &SelfAttentionClass::Describe)
      .def("segments", &SelfAttentionClass::Segments)
      .def("set_layout", &SelfAttentionClass::SetLayout)
      .def("state", &SelfAttentionClass::State)
      .def("load_state", &SelfAttentionClass::LoadState);
}

}  // namespace dsv::attention
