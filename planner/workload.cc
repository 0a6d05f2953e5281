#include "planner/workload.h"

#include <algorithm>

#include "planner/memory_model.h"

namespace dsv::planner {
namespace {

constexpr int kPredictorRank = 16;

int DivideRoundingUp(int a, int b) { return (a + b - 1) / b; }

int ClipsPerGroup(const v1::JobSpec& spec) {
  return DivideRoundingUp(spec.training().batch_size(), spec.parallel().data_parallel());
}

}  // namespace

int JobSize::element_bytes() const {
  switch (spec.training().precision()) {
    case v1::PRECISION_BF16:
      return 2;
    case v1::PRECISION_FP32:
      return 4;
    case v1::PRECISION_FP64:
      return 8;
    default:
      return on_cpu() ? 4 : 2;
  }
}

int JobSize::group_size() const {
  if (spec.sparsity().has_group_size()) return spec.sparsity().group_size();
  // A dense job has no groups, and shares its tokens out in short runs.
  if (spec.attention() == v1::ATTENTION_DENSE) return 32;
  return on_cpu() ? 128 : 256;
}

int JobSize::clips() const {
  return std::min(spec.training().micro_batch_size(), ClipsPerGroup(spec));
}

int JobSize::passes() const { return DivideRoundingUp(ClipsPerGroup(spec), clips()); }

Workload MakeWorkload(const JobSize& job, const v1::Calibration& calibration) {
  const v1::Selector selector = job.spec.sparsity().selector();
  return {.tokens = job.tokens,
          .group_size = job.group_size(),
          .head_dim = static_cast<int>(job.model.head_dim),
          .element_bytes = job.element_bytes(),
          .clips = job.clips(),
          .selection_channels = selector == v1::SELECTOR_WINDOW ? 0 : kPredictorRank,
          .may_fetch_selectively = selector != v1::SELECTOR_FULL_RANK,
          .calibration = calibration,
          .footprint = FootprintOf(job)};
}

v1::BlockSparsity DenseBlock(int heads) {
  v1::BlockSparsity block;
  for (int i = 0; i < heads; ++i) {
    v1::HeadSparsity& head = *block.add_heads();
    head.set_density(1);
    head.set_kept_mass(1);
    head.set_dense(true);
  }
  return block;
}

}  // namespace dsv::planner
