#include "worker/io/random.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace dsv::trainer {
namespace {

// One step of SplitMix64.
uint64_t Mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

uint64_t RandomBits(uint64_t seed, Purpose purpose, uint64_t first, uint64_t second) {
  return Mix(Mix(Mix(Mix(seed) ^ static_cast<uint64_t>(purpose)) ^ first) ^ second);
}

double UnitInterval(uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

at::Tensor NormalNoise(uint64_t bits, at::IntArrayRef shape) {
  return at::randn(shape, at::make_generator<at::CPUGeneratorImpl>(bits), at::kFloat);
}

}  // namespace dsv::trainer
