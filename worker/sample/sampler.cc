#include "worker/sample/sampler.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "worker/data/patches.h"
#include "worker/data/sample_order.h"
#include "worker/io/random.h"

namespace dsv::trainer {

at::Tensor GenerateVideo(RankModel& model, const Ranks& ranks, const Prompt& prompt,
                         const SamplerOptions& options) {
  const at::TensorOptions precise =
      model.compute.dtype(at::toOpMathType(model.compute.dtype().toScalarType()));
  Patcher patcher(model.wan.shape());
  const ClipShape& size = options.size;
  const sparsity::TokenGrid grid = patcher.Grid(size);
  const attention::TokenRange range = model.attention.LocalTokens(grid.tokens());
  const at::Tensor noise = patcher.ToTokens(
      NormalNoise(RandomBits(options.seed, Purpose::kSampling),
                  {model.wan.shape().channels, size.frames, size.height, size.width}));

  // The other ranks' tokens stay zero, so that a sum gathers them.
  const at::Tensor tokens = at::zeros(noise.sizes(), precise);
  const at::Tensor x = tokens.slice(0, range.begin, range.end).unsqueeze(0);
  x.copy_(noise.slice(0, range.begin, range.end));
  const at::Tensor text = prompt.text.to(model.compute).unsqueeze(0);
  const at::Tensor empty_text = prompt.empty_text.to(model.compute).unsqueeze(0);
  const auto sigma = [&](int step) {
    return ShiftedSigma(1 - static_cast<double>(step) / options.steps, options.timestep_shift);
  };
  for (int step = 0; step < options.steps; ++step) {
    const at::Tensor level = at::full({1}, sigma(step), precise.dtype(at::kDouble));
    const auto flow_for = [&](const at::Tensor& caption) {
      return model.runner.Predict({grid, x.to(model.compute), caption, level}).to(precise);
    };
    at::Tensor flow = flow_for(text);
    if (options.guidance != 1) flow = at::lerp(flow_for(empty_text), flow, options.guidance);
    x.add_(flow, sigma(step + 1) - sigma(step));
  }
  ranks.context.AllReduce(tokens).Wait();
  return patcher.ToVideo(tokens.cpu(), grid);
}

}  // namespace dsv::trainer
