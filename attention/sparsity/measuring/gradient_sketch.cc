#include "attention/sparsity/measuring/gradient_sketch.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>

namespace dsv::sparsity {
namespace {

// Returns `count` pseudo-random signs, each the top bit of a hash of its index. Ranks add up their
// sketches, so all ranks need the same signs. The GPU's random number generator cannot be used,
// because its numbers differ between GPU models.
at::Tensor Signs(int64_t count, const at::TensorOptions& options) {
  constexpr auto kGoldenRatio = static_cast<int64_t>(0x9E3779B97F4A7C15);
  const at::Tensor bits = at::arange(count, options.dtype(at::kLong)).mul_(kGoldenRatio);
  bits.bitwise_xor_(bits.bitwise_right_shift(32)).mul_(kGoldenRatio);
  return bits.bitwise_right_shift_(63).to(options).mul_(2).add_(1);
}

}  // namespace

at::Tensor SketchGradient(at::TensorList tensors) {
  TORCH_CHECK_VALUE(!tensors.empty(), "there is no gradient to sketch");
  int64_t total = 0;
  for (const at::Tensor& tensor : tensors) total += tensor.numel();
  const int64_t size = std::min(total, kSketchElements);
  const at::TensorOptions options =
      tensors[0].options().dtype(at::toOpMathType(tensors[0].scalar_type()));
  at::Tensor sketch = at::zeros({size}, options);

  // Element i of the gradient is added, with a random sign, to element i % size of the sketch. The
  // k-th pass over the sketch reads `signs` from offset k, so one short vector of signs is enough.
  const at::Tensor signs = Signs(size + total / kSketchElements, options);
  int64_t done = 0;
  for (const at::Tensor& tensor : tensors) {
    for (at::Tensor rest = tensor.flatten(); rest.numel() > 0;) {
      const int64_t place = done % size;
      const int64_t count = std::min(rest.numel(), size - place);
      sketch.narrow(0, place, count)
          .addcmul_(rest.narrow(0, 0, count).to(options),
                    signs.narrow(0, place + done / size, count));
      rest = rest.slice(0, count);
      done += count;
    }
  }
  return sketch;
}

}  // namespace dsv::sparsity
