// A model declares its parameters but does not own their memory. A WeightStore lends it one block's
// weights at a time, which is what lets them be sharded, and kept in fp32 while compute is bf16.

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
  kAdapter,  // Half of a LoRA pair, used in the activations' type.
};

// The axis of a matrix, or a bias, that a tensor-parallel group cuts into equal parts.
enum class Split { kNone, kOutputs, kInputs };

// What follows a layer's name in those of its adapter's halves.
inline constexpr char kLoraA[] = ".lora_A.weight";
inline constexpr char kLoraB[] = ".lora_B.weight";

// Fresh values are uniform with this mean and standard deviation.
struct Initial {
  double mean = 0;
  double deviation = 0;
};

struct Parameter {
  // The `block` of a parameter that is lent for the whole pass.
  static constexpr int64_t kWholePass = -1;

  std::string name;            // As in diffusers.
  std::vector<int64_t> shape;  // Of the whole, however it is split.
  Initial initial;
  ParameterKind kind = ParameterKind::kCompute;
  int64_t block = kWholePass;
  Split split = Split::kNone;

  // Whether it learns. The WeightStore says.
  bool trained = false;
  // Whether its products take FP8 in the pass under way. The WeightStore says that too.
  bool in_fp8 = false;
  // Defined only while lent. If it is split, this and the gradient are the rank's part.
  at::Tensor value;
  // fp32 or fp64; the backward pass adds to it. Undefined for a frozen parameter.
  at::Tensor gradient;

  int64_t elements() const { return c10::multiply_integers(shape); }
};

// Elements never move, so layers point at them.
using Parameters = std::deque<Parameter>;

enum class Direction { kForward, kBackward };

// A pass is BeginPass, every block forward, every block backward if it trains, and EndPass.
class WeightStore {
 public:
  virtual ~WeightStore() = default;

  virtual void BeginPass(bool training) = 0;
  // Takes back the last block's weights and gradients, and lends this one's.
  virtual void EnterBlock(int64_t block, Direction direction) = 0;
  virtual void EndPass() = 0;
};

}  // namespace dsv::model
