#include "kernels/block_ops.h"

#include <ATen/ATen.h>
#include <torch/library.h>

#include "kernels/bindings/bindings.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels {
namespace {

void CheckActivations(const char* operation, const at::Tensor& x) {
  TORCH_CHECK(x.dim() == 3 && x.is_floating_point(), operation, ": x is ", x.scalar_type(), " ",
              x.sizes(), "; expected floating-point [batch, tokens, width]");
}

}  // namespace

Branch LayerNormBranch(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                       double epsilon, bool fp8) {
  constexpr const char* kName = "modulated_layer_norm";
  CheckActivations(kName, x);
  CheckTensor(kName, "gain", gain, {x.size(0), x.size(2)}, AccumulateType(x), x.device());
  CheckTensor(kName, "shift", shift, {x.size(0), x.size(2)}, AccumulateType(x), x.device());
  if constexpr (bindings::kBuilt) {
    if (bindings::CanFuse(x)) return bindings::Norm(x, gain, shift, {}, epsilon, fp8);
  }
  const at::Tensor normed = twins::ModulatedLayerNorm(x, gain, shift, epsilon);
  return {normed, x, fp8 ? QuantizeRows(normed.flatten(0, 1)) : Fp8Rows()};
}

at::Tensor ModulatedLayerNorm(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                              double epsilon) {
  return LayerNormBranch(x, gain, shift, epsilon).normed;
}

at::Tensor RmsNormRope(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& rotation,
                       double epsilon) {
  constexpr const char* kName = "rms_norm_rope";
  CheckActivations(kName, x);
  CheckTensor(kName, "weight", weight, {x.size(2)}, AccumulateType(x), x.device());
  if (rotation.defined()) {
    TORCH_CHECK(rotation.dim() == 3 && rotation.size(1) > 0 &&
                    x.size(2) % (2 * rotation.size(1)) == 0 && !rotation.requires_grad(),
                kName, ": rotation is ", rotation.sizes(), "; expected a constant ",
                "[tokens, head_dim / 2, 2], with head_dim dividing the width, ", x.size(2));
    CheckTensor(kName, "rotation", rotation, {x.size(1), rotation.size(1), 2}, AccumulateType(x),
                x.device());
  }
  if constexpr (bindings::kBuilt) {
    if (bindings::CanFuse(x, rotation))
      return bindings::Norm(x, weight, {}, rotation, epsilon).normed;
  }
  return twins::RmsNormRope(x, weight, rotation, epsilon);
}

at::Tensor GatedResidual(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& gate) {
  constexpr const char* kName = "gated_residual";
  CheckActivations(kName, x);
  CheckTensor(kName, "branch", branch, x.sym_sizes(), x.scalar_type(), x.device());
  CheckTensor(kName, "gate", gate, {x.size(0), x.size(2)}, AccumulateType(x), x.device());
  if constexpr (bindings::kBuilt) {
    if (bindings::CanFuse(x)) return bindings::GatedResidual(x, branch, gate);
  }
  return twins::GatedResidual(x, branch, gate);
}

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.def("modulated_layer_norm(Tensor x, Tensor gain, Tensor shift, float epsilon) -> Tensor",
              ModulatedLayerNorm);
  library.def(
      "layer_norm_branch(Tensor(a) x, Tensor gain, Tensor shift, float epsilon) -> (Tensor normed, "
      "Tensor(a) residual)",
      [](const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift, double epsilon) {
        const Branch branch = LayerNormBranch(x, gain, shift, epsilon);
        return std::tuple(branch.normed, branch.residual);
      });
  library.def(
      "quantized_layer_norm(Tensor x, Tensor gain, Tensor shift, float epsilon) -> (Tensor normed, "
      "Tensor values, Tensor scales)",
      [](const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift, double epsilon) {
        const Branch branch = LayerNormBranch(x, gain, shift, epsilon, /*fp8=*/true);
        return std::tuple(branch.normed, branch.fp8.values, branch.fp8.scales);
      });
  library.def("rms_norm_rope(Tensor x, Tensor weight, Tensor? rotation, float epsilon) -> Tensor",
              [](const at::Tensor& x, const at::Tensor& weight,
                 const std::optional<at::Tensor>& rotation, double epsilon) {
                return RmsNormRope(x, weight, rotation.value_or(at::Tensor()), epsilon);
              });
  library.def("gated_residual(Tensor x, Tensor branch, Tensor gate) -> Tensor", GatedResidual);
}

}  // namespace dsv::kernels
