#include <ATen/ATen.h>

#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels::twins {

at::Tensor ModulatedLayerNorm(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& shift,
                              double epsilon) {
  const at::Tensor normal = at::layer_norm(x.to(AccumulateType(x)), {x.size(2)}, {}, {}, epsilon);
  return at::addcmul(shift.unsqueeze(1), normal, gain.unsqueeze(1)).to(x.scalar_type());
}

at::Tensor RmsNormRope(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& rotation,
                       double epsilon) {
  const at::Tensor wide = x.to(AccumulateType(x));
  at::Tensor result = wide * (wide.square().mean(-1, true) + epsilon).rsqrt() * weight;
  if (rotation.defined()) {
    // Rotating a pair of channels is a complex multiplication.
    const int64_t pairs = rotation.size(1);
    const at::Tensor heads =
        result.contiguous().view({x.size(0), x.size(1), x.size(2) / (2 * pairs), pairs, 2});
    const at::Tensor turn = at::view_as_complex(rotation.contiguous()).unsqueeze(1);
    result = at::view_as_real(at::view_as_complex(heads) * turn).flatten(2);
  }
  return result.to(x.scalar_type());
}

at::Tensor GatedResidual(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& gate) {
  const at::ScalarType wide = AccumulateType(x);
  return at::addcmul(x.to(wide), branch.to(wide), gate.unsqueeze(1)).to(x.scalar_type());
}

}  // namespace dsv::kernels::twins
