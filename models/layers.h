// Linear layers whose backward pass adds straight into the parameters' fp32 gradients. Autograd
// holds no weights: it reads them from the Parameter when it runs, so they can be taken back
// between the forward and backward passes. Activations are [batch, tokens, channels].

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "models/parameters.h"

namespace dsv::model {

struct LoraOptions {
  int64_t rank = 0;  // 0: no adapters.
  double scale = 1;
};

// x W' + b, plus scale x A' B' with an adapter.
struct Linear {
  const Parameter* weight = nullptr;
  const Parameter* bias = nullptr;
  const Parameter* lora_a = nullptr;
  const Parameter* lora_b = nullptr;
  double lora_scale = 1;
};

// Declares parameters under one prefix.
class LayerFactory {
 public:
  LayerFactory(Parameters& parameters, std::string prefix, int64_t block, LoraOptions lora = {});

  const Parameter* AddPrecise(const std::string& name, std::vector<int64_t> shape, Initial initial);
  // `shape` is the outputs, then the inputs. The weights are Xavier's times `gain`.
  Linear AddLinear(const std::string& name, const std::vector<int64_t>& shape, double gain = 1,
                   ParameterKind kind = ParameterKind::kCompute);

 private:
  const Parameter* Add(const std::string& name, std::vector<int64_t> shape, Initial initial,
                       ParameterKind kind);

  Parameters& parameters_;
  std::string prefix_;
  int64_t block_;
  LoraOptions lora_;
};

// A parameter that is lent for the whole pass, for use in any differentiable operation.
at::Tensor Tracked(const Parameter& parameter);

// A layer's gradient is computed only if `x` requires one.
at::Tensor Apply(const Linear& layer, const at::Tensor& x);
// Several layers of one input, whose gradient then sums inside the matrix products.
std::vector<at::Tensor> ApplyEach(const std::vector<Linear>& layers, const at::Tensor& x);

// residual + gate * layer(x), where gate is [batch, channels].
at::Tensor AddGated(const at::Tensor& residual, const Linear& layer, const at::Tensor& x,
                    const at::Tensor& gate);

// Whether a result is wanted, or only as a place to start the backward pass from.
enum class OutputUse { kValue, kGraphOnly };

// residual + gate * down(gelu(up(x))).
at::Tensor AddGatedMlp(const at::Tensor& residual, const Linear& up, const Linear& down,
                       const at::Tensor& x, const at::Tensor& gate, OutputUse use);

}  // namespace dsv::model
