#include "worker/engine/activation_checkpointing.h"

#include <algorithm>

#include "planner/offload.h"

namespace dsv::trainer {
namespace {

// The rest is for the allocator's fragments, libraries' workspaces and a change of layout.
constexpr double kUsableShare = 0.75;

int64_t KeptBlocks(v1::Recompute policy, const ModelShape& shape, const PassSize& pass,
                   int64_t free_bytes) {
  if (policy == v1::RECOMPUTE_ALL) return 0;
  if (policy == v1::RECOMPUTE_NONE || pass.local_tokens == 0) return shape.blocks;

  const double rows = static_cast<double>(pass.clips) * pass.local_tokens;
  const double activation = rows * shape.width() * pass.element_bytes;
  const double hidden = rows * shape.ffn_dim * pass.element_bytes;
  // A bit for each key and group of 128 queries.
  const double selection = rows * shape.heads * pass.tokens / (128 * 8);
  // The input and attention's output. A rank with peers counts a third activation, as a margin.
  const double always = (pass.local_tokens < pass.tokens ? 3 : 2) * activation + selection;
  const double if_kept = 13 * activation + hidden;
  // The running block: its activations, their gradients, attention's sums, two blocks' weights.
  const double running = 2 * if_kept + 12 * activation + 12.0 * CountBlockParameters(shape);

  const double spare = kUsableShare * free_bytes - shape.blocks * always - running;
  return static_cast<int64_t>(std::clamp<double>(spare / if_kept, 0, shape.blocks));
}

}  // namespace

ActivationCheckpointing ChooseCheckpointing(const v1::TrainingSpec& spec, const ModelShape& shape,
                                            const PassSize& pass, DeviceRoom room) {
  const int64_t kept = KeptBlocks(spec.recompute(), shape, pass, room.free_bytes);
  // With room to keep activations, nothing needs to leave.
  if (kept > 0 && !spec.has_offload_blocks()) return {.kept_blocks = kept};
  const double block_bytes =
      2.0 * pass.clips * pass.local_tokens * shape.width() * pass.element_bytes;
  return {.kept_blocks = kept,
          .offloaded_blocks = OffloadedBlocks(spec, shape.blocks, block_bytes, room.total_bytes)};
}

}  // namespace dsv::trainer
