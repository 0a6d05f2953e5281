// The layers that different model families share. Activations are [batch, tokens, channels].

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
  int64_t rank = 0;  // At 0 there are no adapters.
  double scale = 1;
  std::vector<std::string> layers;  // The adapted layers, by their names within a block.

  bool operator==(const LoraOptions&) const = default;
};

// How a job changes a model's blocks.
struct BlockOptions {
  LoraOptions lora;
  // It is null without tensor parallelism, and must otherwise outlive the model.
  const TensorGroup* tensor_group = nullptr;
};

// A layer norm with a learned gain and shift for each channel.
struct LayerNorm {
  at::Tensor operator()(const at::Tensor& x) const { return BranchOff(x).normed; }
  kernels::Branch BranchOff(const at::Tensor& x, bool fp8 = false) const;

  const Parameter* weight = nullptr;
  const Parameter* bias = nullptr;
  double epsilon = 0;
};

// Embeds noise levels, fp64 [batch], as [batch, 1, width] in fp32 or fp64.
struct TimeEmbedder {
  at::Tensor operator()(const at::Tensor& sigma) const;

  Linear in, out;
  const Parameter* in_weight = nullptr;
};

// Makes layers, and declares their parameters under names that start with `prefix`.
class LayerFactory {
 public:
  LayerFactory(Parameters& parameters, std::string prefix, int64_t block = Parameter::kWholePass,
               BlockOptions options = {});

  const Parameter* AddPrecise(const std::string& name, std::vector<int64_t> shape, Initial initial);
  // `shape` lists the outputs, then the inputs. Weights use Xavier initialisation, times `gain`.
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

// Returns a parameter's value for use in any operation that autograd records. The parameter must
// stay unsharded for the whole pass.
at::Tensor Tracked(const Parameter& parameter);

// Joins several inputs along their channels, and reorders each token's values from (cell, channel)
// to (channel, cell), as a convolution's weights expect. A cell is one position in a patch.
at::Tensor ChannelsFirst(const std::vector<at::Tensor>& parts, int64_t cells);

// Returns the fp64 table of rotary position embedding (RoPE) that kernels::RmsNormRope takes.
// `positions` is [tokens, 3]: each token's frame, row and column. `pairs` is the number of channel
// pairs that each of those three rotates.
at::Tensor RotaryTable(const at::Tensor& positions, std::array<int64_t, 3> pairs, double base);

}  // namespace dsv::model
