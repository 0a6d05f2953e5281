// A model declares its parameters but does not own their memory. FSDP (trainer::ShardedWeights)
// gives them values for one block at a time, so they can be sharded, and kept in fp32 while the
// model computes in bf16.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace dsv::model {

enum class ParameterKind {
  kCompute,  // Used in the activations' type.
  kPrecise,  // Used in fp32 or better: norms, tables and the time embedding.
  kAdapter,  // A LoRA's A or B matrix, used in the activations' type.
};

// The axis of a matrix, or a bias, that a tensor-parallel group cuts into equal parts.
enum class Split { kNone, kOutputs, kInputs };

// The names of a LoRA's two matrices are their layer's name followed by these.
inline constexpr char kLoraA[] = ".lora_A.weight";
inline constexpr char kLoraB[] = ".lora_B.weight";

// Initial values are drawn uniformly, with this mean and standard deviation.
struct Initial {
  double mean = 0;
  double deviation = 0;
};

struct Parameter {
  // The `block` of a parameter that stays unsharded for the whole forward and backward pass.
  static constexpr int64_t kWholePass = -1;

  std::string name;            // As in diffusers.
  std::vector<int64_t> shape;  // The shape of the whole parameter, even if it is split.
  Initial initial;
  ParameterKind kind = ParameterKind::kCompute;
  int64_t block = kWholePass;
  Split split = Split::kNone;

  // FSDP sets the members below.
  bool trained = false;
  // Whether the current pass multiplies by this parameter in FP8.
  bool in_fp8 = false;
  // It is defined only while the parameter is unsharded. Under tensor parallelism, this and the
  // gradient are this rank's part.
  at::Tensor value;
  // The backward pass adds to this, in fp32 or fp64. It is undefined for a frozen parameter.
  at::Tensor gradient;

  int64_t elements() const { return c10::multiply_integers(shape); }
};

// A deque never moves its elements, so layers can point at them.
using Parameters = std::deque<Parameter>;

}  // namespace dsv::model
