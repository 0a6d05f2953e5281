#include "kernels/cuda/layers/block_ops.h"

#include <torch/autograd.h>

#include <algorithm>

#include "kernels/bindings/bindings.h"
#include "kernels/bindings/device.h"
#include "kernels/runs.h"
#include "kernels/tensors.h"

namespace dsv::kernels::bindings {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

float* Floats(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

cuda::Activations ShapeOf(const Tensor& x) {
  // Launch as many blocks as can be resident on the GPU at once.
  const int64_t warps = CeilDiv(x.size(2), 32 * cuda::kChannelsPerThread);
  const int64_t blocks = Multiprocessors(x) * (32 / warps);
  const int64_t strips = std::clamp<int64_t>(blocks / x.size(0), 1, CeilDiv(x.size(1), 4));
  return {static_cast<int>(x.size(0)), static_cast<int>(x.size(1)), static_cast<int>(x.size(2)),
          static_cast<int>(strips)};
}

Tensor EmptySums(const Tensor& x, const cuda::Activations& shape) {
  return at::empty({shape.batch, shape.strips, shape.width}, x.options().dtype(at::kFloat));
}

cuda::Norm NormOf(const Tensor& x, const Tensor& gain, const Tensor& rotation,
                  const Tensor& moments) {
  const int head_dim = rotation.defined() ? 2 * rotation.size(1) : 0;
  return {ShapeOf(x), x.data_ptr(), Floats(gain), Floats(rotation), head_dim, Floats(moments)};
}

struct FusedNorm : torch::autograd::Function<FusedNorm> {
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& gain,
                               const std::optional<Tensor>& shift,
                               const std::optional<Tensor>& rotation, double epsilon,
                               const Fp8Rows& fp8) {
    const c10::cuda::CUDAGuard guard(x.device());
    const Tensor moments = at::empty({x.size(0), x.size(1), 2}, gain.options());
    const Tensor turns = rotation.value_or(Tensor());
    Tensor result = at::empty(x.sizes(), x.options());
    const cuda::NormResult to = {result.data_ptr(),
                                 fp8.values.defined() ? fp8.values.data_ptr() : nullptr,
                                 Floats(fp8.scales)};
    C10_CUDA_CHECK(cuda::NormForward(NormOf(x, gain, turns, moments),
                                     Floats(shift.value_or(Tensor())), epsilon, to,
                                     c10::cuda::getCurrentCUDAStream()));
    context->save_for_backward({x, gain, turns, moments});
    context->set_materialize_grads(false);
    return {result, x};
  }

  static variable_list backward(AutogradContext* context, variable_list upstream) {
    if (!upstream[0].defined()) return {upstream[1], {}, {}, {}, {}, {}};
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const c10::cuda::CUDAGuard guard(x.device());
    const cuda::Norm norm = NormOf(x, saved[1], saved[2], saved[3]);
    const bool layer_norm = saved[1].dim() == 2;
    const Tensor gradient = at::empty(x.sizes(), x.options());
    const Tensor gain_sums = EmptySums(x, norm.shape);
    const Tensor shift_sums = layer_norm ? EmptySums(x, norm.shape) : Tensor();
    const Tensor of_residual = Dense(upstream[1]);
    C10_CUDA_CHECK(cuda::NormBackward(norm, Dense(upstream[0]).data_ptr(),
                                      of_residual.defined() ? of_residual.data_ptr() : nullptr,
                                      gradient.data_ptr(), Floats(gain_sums), Floats(shift_sums),
                                      c10::cuda::getCurrentCUDAStream()));
    if (layer_norm) return {gradient, ColumnSums(gain_sums), ColumnSums(shift_sums), {}, {}, {}};
    return {gradient, ColumnSums(gain_sums.view({1, -1, x.size(2)}))[0], {}, {}, {}, {}};
  }
};

struct FusedGate : torch::autograd::Function<FusedGate> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& branch,
                        const Tensor& gate) {
    const c10::cuda::CUDAGuard guard(x.device());
    Tensor result = at::empty(x.sizes(), x.options());
    C10_CUDA_CHECK(cuda::GateForward(ShapeOf(x), x.data_ptr(), branch.data_ptr(), Floats(gate),
                                     result.data_ptr(), c10::cuda::getCurrentCUDAStream()));
    context->save_for_backward({branch, gate});
    return result;
  }

  static variable_list backward(AutogradContext* context, variable_list upstream) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& branch = saved[0];
    const c10::cuda::CUDAGuard guard(branch.device());
    const cuda::Activations shape = ShapeOf(branch);
    const Tensor gradient = at::empty(branch.sizes(), branch.options());
    const Tensor gate_sums = EmptySums(branch, shape);
    C10_CUDA_CHECK(cuda::GateBackward(shape, Dense(upstream[0]).data_ptr(), branch.data_ptr(),
                                      Floats(saved[1]), gradient.data_ptr(), Floats(gate_sums),
                                      c10::cuda::getCurrentCUDAStream()));
    return {upstream[0], gradient, ColumnSums(gate_sums)};
  }
};

}  // namespace

bool CanFuse(const Tensor& x, const Tensor& rotation) {
  const int64_t head_dim = rotation.defined() ? 2 * rotation.size(1) : 0;
  return HasKernels(x) && x.numel() > 0 && x.size(2) % cuda::kChannelsPerThread == 0 &&
         x.size(2) <= cuda::kMaxWidth && head_dim % cuda::kChannelsPerThread == 0 &&
         head_dim <= cuda::kWidestRotation;
}

Branch Norm(const Tensor& x, const Tensor& gain, const Tensor& shift, const Tensor& rotation,
            double epsilon, bool fp8) {
  const Fp8Rows quantized = fp8 ? EmptyFp8(x.detach().flatten(0, 1)) : Fp8Rows();
  const variable_list results = FusedNorm::apply(Dense(x), Dense(gain), IfDefined(Dense(shift)),
                                                 IfDefined(Dense(rotation)), epsilon, quantized);
  return {results[0], results[1], quantized};
}

Tensor GatedResidual(const Tensor& x, const Tensor& branch, const Tensor& gate) {
  return FusedGate::apply(Dense(x), Dense(branch), Dense(gate));
}

}  // namespace dsv::kernels::bindings
