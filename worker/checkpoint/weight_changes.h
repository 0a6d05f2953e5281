// What a LoRA adds to a model's parameters, whichever file it came from.

#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "models/family.h"
#include "models/model.h"
#include "worker/engine/weights/weight_source.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

// Each key is one of the three prefixes below, and then a parameter's name. The parameter changes
// by B A + difference, where A is [rank, inputs] and B is [outputs, rank] with any scale folded in.
// Checkpoints store these keys.
using WeightChanges = TensorMap;
inline constexpr char kChangeA[] = "a/";
inline constexpr char kChangeB[] = "b/";
inline constexpr char kChangeDifference[] = "difference/";

// Multiplies the changes by `strength`, and returns them in fp32.
WeightChanges Scaled(WeightChanges changes, double strength);

// Returns `base` with the changes added. The sums are computed on `device`.
WeightSource WithChanges(WeightSource base, WeightChanges changes, at::Device device);

// Returns the changes that the model's own adapters make. `source` supplies their values.
WeightChanges ChangesOfAdapters(const model::Model& model, double scale,
                                const WeightSource& source);

// Converts the changes to a LoRA file's tensors. It writes no alpha, so loaders use a scale of 1.
TensorMap ToLoraTensors(const WeightChanges& changes, const model::Model& model,
                        const LoraFormat& format);

// Puts a parameter's rows where they lie in the stored tensor `name`, with zeros for the rows of
// any other parameters that are fused with it.
at::Tensor ToStoredRows(const at::Tensor& values, const StoredName& name);

// Returns the name of the layer that owns a weight or bias. Any other name is returned unchanged.
std::string LayerOf(const std::string& parameter);

}  // namespace dsv::trainer
