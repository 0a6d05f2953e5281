// A linear layer's low-rank adapter, and its gradients.

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "models/parameters.h"

namespace dsv::model {

// It adds scale B A to the layer's weight. A layer without one has nulls.
struct Adapter {
  const Parameter* a = nullptr;
  const Parameter* b = nullptr;
  double scale = 1;
};

struct AdaptedOutput {
  Adapter adapter;
  at::Tensor gradient;  // [rows, channels]
  at::Tensor gate;      // [channels], if one multiplies the output.
};

// For layers of one input `x`, [rows, channels], which is read twice however many they are.
void AddAdapterGradients(const at::Tensor& x, const std::vector<AdaptedOutput>& outputs);

}  // namespace dsv::model
