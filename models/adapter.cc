#include "models/adapter.h"

#include <ATen/ATen.h>

#include "kernels/matrix_ops.h"
#include "kernels/tensors.h"

namespace dsv::model {

void AddAdapterGradients(const at::Tensor& x, const std::vector<AdaptedOutput>& outputs) {
  if (outputs.empty()) return;
  const auto count = std::ssize(outputs);
  std::vector<at::Tensor> each_a;
  each_a.reserve(count);
  for (const AdaptedOutput& output : outputs) each_a.push_back(output.adapter.a->value);
  const std::vector<at::Tensor> narrowed =
      x.mm(kernels::Concatenate(each_a, 0).t()).chunk(count, 1);

  std::vector<at::Tensor> of_narrowed;
  for (int64_t i = 0; i < count; ++i) {
    const auto& [adapter, gradient, gate] = outputs[i];
    const auto gated = [&](const at::Tensor& rows) { return gate.defined() ? rows * gate : rows; };
    const at::Tensor factor = gated(adapter.b->value.t()).to(x.scalar_type());
    const auto [projected, weighed] = kernels::LowRankProducts(gradient, factor, narrowed[i]);
    adapter.b->gradient.add_(gated(weighed).t(), adapter.scale);
    of_narrowed.push_back(projected);
  }

  const at::Tensor left = kernels::Concatenate(of_narrowed, 1).t();
  const at::Tensor of_a =
      at::empty({left.size(0), x.size(1)}, outputs[0].adapter.a->gradient.options());
  kernels::MultiplyInto(of_a, left, x, /*keep=*/0);
  const std::vector<at::Tensor> of_each = of_a.chunk(count);
  for (int64_t i = 0; i < count; ++i) {
    outputs[i].adapter.a->gradient.add_(of_each[i], outputs[i].adapter.scale);
  }
}

}  // namespace dsv::model
