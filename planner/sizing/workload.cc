#include "planner/sizing/workload.h"

#include <algorithm>

#include "attention/layout/defaults.h"
#include "planner/sizing/memory_model.h"

namespace dsv::planner {
namespace {

int DivideRoundingUp(int a, int b) { return (a + b - 1) / b; }

int ClipsPerGroup(const v1::JobSpec& spec) {
  return DivideRoundingUp(spec.training().batch_size(), MeshShape(spec.parallel()).data_parallel);
}

}  // namespace

int JobSize::element_bytes() const {
  switch (spec.training().precision()) {
    case v1::PRECISION_BF16:
    case v1::PRECISION_FP8:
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
  if (spec.attention() == v1::ATTENTION_DENSE) return layout::kDenseGroupSize;
  return layout::LargestGroupSize(on_cpu());
}

double JobSize::density() const {
  return spec.sparsity().has_density() ? spec.sparsity().density() : layout::kUsualDensity;
}

int JobSize::clips() const {
  return std::min(spec.training().micro_batch_size(), ClipsPerGroup(spec));
}

int JobSize::passes() const { return DivideRoundingUp(ClipsPerGroup(spec), clips()); }

layout::Workload MakeWorkload(const JobSize& job, const layout::Costs& costs) {
  const v1::Selector selector = job.spec.sparsity().selector();
  return {.tokens = job.tokens,
          .group_size = job.group_size(),
          .head_dim = static_cast<int>(job.model.head_dim),
          .element_bytes = job.element_bytes(),
          .clips = job.clips(),
          .selection_channels = selector == v1::SELECTOR_WINDOW ? 0 : int{kernels::kFeatureRank},
          .may_fetch_selectively = selector != v1::SELECTOR_FULL_RANK,
          .takes_cells = selector != v1::SELECTOR_WINDOW &&
                         job.spec.sparsity().grouping() != v1::GROUPING_POSITION,
          .costs = costs,
          .footprint = FootprintOf(job)};
}

layout::Links DefaultLinks(v1::DeviceKind device) {
  return device == v1::DEVICE_KIND_CPU ? layout::kCpuLinks : layout::kGpuLinks;
}

}  // namespace dsv::planner
