#include "attention/self_attention.h"

#include <ATen/ATen.h>

#include "attention/exchange/link_speeds.h"
#include "attention/head_loads.h"
#include "attention/self_attention_impl.h"

namespace dsv::attention {

SelfAttention::Impl::Impl(const SelfAttentionOptions& settings, ProcessGroup all_ranks,
                          const ProcessGroup& context)
    : options(settings),
      all(std::move(all_ranks)),
      network(context, settings.device, settings.nodes),
      kept_row_bytes(AgreeOnKeptRows(settings, network)),
      calibration(Calibrate(settings, all, context.size())),
      controller(MakeController(settings, calibration.dense_above, context.size())),
      runner(controller.get(), settings.device, SelectionBytes(settings.device)),
      plans(network, controller && controller->options().tail),
      layout(settings.blocks,
             dsv::layout::UlyssesLayout(static_cast<int>(settings.heads), context.size())),
      last_step(settings.device) {
  if (context.size() == 1) return;
  const bool rebalances = settings.rebalances && controller;
  if (rebalances || settings.measures_links) links = MeasureLinks(network, all);
  if (rebalances) rebalancer.emplace(*controller, network, calibration.costs, links);
}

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

void SelfAttention::SetWorldGroup(const ProcessGroup& all) { impl_->all = all; }

void SelfAttention::SetLayout(layout::Layout blocks) {
  const SelfAttentionOptions& options = impl_->options;
  TORCH_CHECK_VALUE(std::ssize(blocks) == options.blocks, "the layout has ", blocks.size(),
                    " blocks, but the model has ", options.blocks);
  for (size_t block = 0; block < blocks.size(); ++block) {
    const auto error = layout::ValidationError(blocks[block], static_cast<int>(options.heads),
                                               impl_->network.group().size());
    TORCH_CHECK_VALUE(!error, "block ", block, " of the layout: ", error.value_or(""));
  }
  impl_->layout = std::move(blocks);
}

const layout::Layout& SelfAttention::layout() const { return impl_->layout; }

const Calibration& SelfAttention::calibration() const { return impl_->calibration; }

const layout::Links& SelfAttention::links() const { return impl_->links; }

layout::AttentionShape SelfAttention::Shape() const {
  layout::AttentionShape shape = ShapeOf(impl_->options, controller());
  shape.SetMask(impl_->heaviest);
  shape.heads_per_key = static_cast<int>(impl_->heads_per_key);
  shape.may_fetch_selectively &= shape.heads_per_key == 1;
  shape.global_tokens = impl_->most_global_tokens;
  shape.clips = static_cast<int>(impl_->most_clips);
  shape.kept_row_bytes = static_cast<double>(impl_->kept_row_bytes);
  return shape;
}

std::vector<double> SelfAttention::BandShares() const { return impl_->tally.BandShares(); }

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

}  // namespace dsv::attention
