// The layers that families share. Activations are [batch, tokens, channels].

#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/block_ops.h"
#include "models/linear.h"
#include "models/parameters.h"
#include "models/split_linear.h"

namespace dsv::model {

struct LoraOptions {
  int64_t rank = 0;  // 0: no adapters.
  double scale = 1;
  std::vector<std::string> layers;  // By their names within a block.

  bool operator==(const LoraOptions&) const = default;
};

// How a job changes a model's blocks.
struct BlockOptions {
  LoraOptions lora;
  const TensorGroup* tensor_group = nullptr;  // Null: matrices are whole. It outlives the model.
};

// With a gain and a shift for each channel.
struct LayerNorm {
  at::Tensor operator()(const at::Tensor& x) const { return BranchOff(x).normed; }
  kernels::Branch BranchOff(const at::Tensor& x, bool fp8 = false) const;

  const Parameter* weight = nullptr;
  const Parameter* bias = nullptr;
  double epsilon = 0;
};

// Noise levels, fp64 [batch], to [batch, 1, width] in fp32 or fp64.
struct TimeEmbedder {
  at::Tensor operator()(const at::Tensor& sigma) const;

  Linear in, out;
  const Parameter* in_weight = nullptr;
};

// Declares parameters under one prefix.
class LayerFactory {
 public:
  LayerFactory(Parameters& parameters, std::string prefix, int64_t block = Parameter::kWholePass,
               BlockOptions options = {});

  const Parameter* AddPrecise(const std::string& name, std::vector<int64_t> shape, Initial initial);
  // `shape` is the outputs, then the inputs. The weights are Xavier's times `gain`.
  Linear AddLinear(const std::string& name, const std::vector<int64_t>& shape, double gain = 1,
                   ParameterKind kind = ParameterKind::kCompute);
  SplitLinear AddSplitLinear(const std::string& name, const std::vector<int64_t>& shape,
                             Split split);
  LayerNorm AddLayerNorm(const std::string& name, int64_t width, double epsilon);
  TimeEmbedder AddTimeEmbedder(const std::string& name, int64_t features, int64_t width);

 private:
  const Parameter* Add(const std::string& name, std::vector<int64_t> shape, Initial initial,
                       ParameterKind kind, Split split = Split::kNone);
  Linear AddPart(const std::string& name, const std::vector<int64_t>& shape, double gain,
                 ParameterKind kind, Split split);

  Parameters& parameters_;
  std::string prefix_;
  int64_t block_;
  BlockOptions options_;
};

// A parameter that is lent for the whole pass, for use in any differentiable operation.
at::Tensor Tracked(const Parameter& parameter);

// Tokens whose values are ordered (cell, channel), as one whose values are ordered (channel, cell)
// over all their channels: what a convolution's weights expect.
at::Tensor ChannelsFirst(const std::vector<at::Tensor>& parts, int64_t cells);

// Rotary position embedding as kernels::RmsNormRope takes it, in fp64. `positions` is [tokens, 3]
// frames, rows and columns, and `pairs` the pairs of channels that each of the three turns.
at::Tensor RotaryTable(const at::Tensor& positions, std::array<int64_t, 3> pairs, double base);

}  // namespace dsv::model
