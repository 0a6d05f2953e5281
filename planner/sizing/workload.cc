#include "planner/sizing/workload.h"

#include <algorithm>

#include "attention/layout/cost_model.h"
#include "attention/layout/defaults.h"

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

layout::AttentionShape JobSize::attention() const {
  const v1::Selector selector = spec.sparsity().selector();
  return {.blocks = static_cast<int>(model.blocks),
          .heads = static_cast<int>(model.heads),
          .head_dim = static_cast<int>(model.head_dim),
          .element_bytes = element_bytes(),
          .tokens = tokens,
          .global_tokens = FamilyOf(model).Profile(model).global_tokens,
          .clips = clips(),
          .group_size = group_size(),
          .groups_by_content = selector != v1::SELECTOR_WINDOW &&
                               spec.sparsity().grouping() != v1::GROUPING_POSITION,
          .selection_channels = selector == v1::SELECTOR_WINDOW ? 0 : int{kernels::kFeatureRank},
          .may_fetch_selectively = selector != v1::SELECTOR_FULL_RANK};
}

layout::Links DefaultLinks(v1::DeviceKind device) {
  return device == v1::DEVICE_KIND_CPU ? layout::kCpuLinks : layout::kGpuLinks;
}

}  // namespace dsv::planner
