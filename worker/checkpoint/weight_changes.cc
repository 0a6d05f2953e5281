#include "worker/checkpoint/weight_changes.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/strip.h"

namespace dsv::trainer {
namespace {

using model::Parameter;

at::Tensor Find(const WeightChanges& changes, const char* prefix, const Parameter& parameter) {
  const auto found = changes.find(prefix + parameter.name);
  return found == changes.end() ? at::Tensor() : found->second;
}

}  // namespace

WeightChanges Scaled(WeightChanges changes, double strength) {
  for (auto& [key, tensor] : changes) {
    tensor = (key.starts_with(kChangeA) ? tensor : tensor * strength).to(at::kFloat);
  }
  return changes;
}

WeightSource WithChanges(WeightSource base, WeightChanges changes, at::Device device) {
  if (changes.empty()) return base;
  return [base = std::move(base), changes = std::move(changes), device](
             const Parameter& parameter, int64_t begin, int64_t count) {
    at::Tensor values = base(parameter, begin, count);
    const at::Tensor a = Find(changes, kChangeA, parameter);
    const at::Tensor difference = Find(changes, kChangeDifference, parameter);
    if (!a.defined() && !difference.defined()) return values;
    values = values.to(device, values.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
    if (difference.defined()) {
      values = values + difference.flatten().narrow(0, begin, count).to(values.options());
    }
    if (!a.defined()) return values;
    // Only the rows that hold the wanted elements are multiplied.
    const int64_t inputs = a.size(1);
    const at::Tensor rows = Find(changes, kChangeB, parameter)
                                .slice(0, begin / inputs, (begin + count + inputs - 1) / inputs);
    const at::Tensor product = rows.to(values.options()).mm(a.to(values.options()));
    return values + product.flatten().narrow(0, begin % inputs, count);
  };
}

WeightChanges ChangesOfAdapters(const model::Model& model, double scale,
                                const WeightSource& source) {
  WeightChanges changes;
  for (const Parameter& parameter : model.parameters()) {
    absl::string_view layer = parameter.name;
    const bool is_a = absl::ConsumeSuffix(&layer, model::kLoraA);
    if (!is_a && !absl::ConsumeSuffix(&layer, model::kLoraB)) continue;
    changes[(is_a ? kChangeA : kChangeB) + std::string(layer) + ".weight"] =
        source(parameter, 0, parameter.elements()).view(parameter.shape).to(at::kFloat);
  }
  return Scaled(std::move(changes), scale);
}

TensorMap ToLoraTensors(const WeightChanges& changes, const model::Model& model,
                        const LoraFormat& format) {
  // diffusers uses one layer's LoRA rank as every layer's alpha, so pad all layers to one rank.
  int64_t rank = 0;
  for (const auto& [key, tensor] : changes) {
    if (key.starts_with(kChangeA)) rank = std::max(rank, tensor.size(0));
  }
  TensorMap tensors;
  const auto append = [&](const std::string& key, const at::Tensor& values, int64_t axis) {
    at::Tensor& all = tensors[key];
    all = all.defined() ? at::cat({all, values}, axis) : values;
  };
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.kind == model::ParameterKind::kAdapter) continue;
    const StoredName stored = format.key(parameter.name);
    const std::string layer = LayerOf(stored.name);
    if (const at::Tensor a = Find(changes, kChangeA, parameter); a.defined()) {
      // A convolution's A has the kernel's shape, and its B is a convolution of size 1.
      std::vector<int64_t> a_shape = parameter.shape;
      a_shape[0] = rank;
      std::vector<int64_t> b_shape = {parameter.shape[0], rank};
      b_shape.resize(a_shape.size(), 1);
      const int64_t padding = rank - a.size(0);
      const at::Tensor b = at::constant_pad_nd(Find(changes, kChangeB, parameter), {0, padding});
      // For fused layers, the A matrices are stacked and the B matrices form a block diagonal.
      append(layer + model::kLoraA, at::constant_pad_nd(a, {0, 0, 0, padding}).reshape(a_shape), 0);
      append(layer + model::kLoraB, ToStoredRows(b.reshape(b_shape), stored), 1);
    }
    if (const at::Tensor difference = Find(changes, kChangeDifference, parameter);
        difference.defined()) {
      at::Tensor& sum = tensors[layer + (stored.name.ends_with(".bias") ? ".diff_b" : ".diff")];
      const at::Tensor rows = ToStoredRows(difference, stored);
      sum = sum.defined() ? sum + rows : rows;
    }
  }
  return tensors;
}

at::Tensor ToStoredRows(const at::Tensor& values, const StoredName& name) {
  if (name.parts == 1) return values;
  const std::vector<at::Tensor> own = values.chunk(std::ssize(name.taken));
  std::vector<at::Tensor> parts(name.parts, at::zeros_like(own[0]));
  for (size_t i = 0; i < own.size(); ++i) parts[name.taken[i]] = own[i];
  return at::cat(parts);
}

std::string LayerOf(const std::string& parameter) {
  // Older versions of ComfyUI call a norm's weight its scale.
  for (const char* ending : {".weight", ".bias", ".scale"}) {
    if (parameter.ends_with(ending)) return std::string(absl::StripSuffix(parameter, ending));
  }
  return parameter;
}

}  // namespace dsv::trainer
