// Random numbers are pure functions of the job's seed, so there is no generator state to store and
// no result depends on the number of ranks. reference/flow.py draws the same numbers in Python.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace dsv::trainer {

// What a number is drawn for. Never change these values: each seed would give different results.
enum class Purpose : uint64_t {
  kOrder = 1,
  kTimestep = 2,
  kCaption = 3,
  kNoise = 4,
  kValidation = 5,
  kWeights = 6,
  kSampling = 7,
  kFirstFrame = 8,
  kMixing = 20,
  kDataset = 21,
  kCaptionChoice = 22,
  kBucketOrder = 23,
};

// Returns 64 random bits that depend on every argument.
uint64_t RandomBits(uint64_t seed, Purpose purpose, uint64_t first = 0, uint64_t second = 0);

// Converts random bits to a number in [0, 1).
double UnitInterval(uint64_t bits);

// Returns an fp32 tensor on the CPU.
at::Tensor NormalNoise(uint64_t bits, at::IntArrayRef shape);

}  // namespace dsv::trainer
