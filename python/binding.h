// Declarations shared by the source files of the Python binding.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/core/ivalue.h>
#include <c10/core/InferenceMode.h>

#include <cstdint>
#include <vector>

#include "attention/self_attention.h"

namespace dsv::attention {

// Turns off inference mode, autograd and autocast in a scope, so that tensors kept in attention's
// state do not depend on the caller's modes.
struct PlainModes {
  c10::InferenceMode inference{false};
  at::NoGradGuard no_gradients;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// Reads the list that TokenSequence.encode in sequence.py writes.
Sequence ToSequence(const std::vector<int64_t>& numbers);

// Returns the mean noise level of each of the mask's token ranges, for each clip of the batch.
// `levels` must broadcast to [batch, the sequence's frames].
std::vector<double> LevelsOfSegments(const at::Tensor& levels, const mask::Mask& video,
                                     int64_t batch);

// Returns the C++ object inside a torch.classes.dsv.SelfAttention.
SelfAttention& AttentionOf(const c10::IValue& instance);

}  // namespace dsv::attention
