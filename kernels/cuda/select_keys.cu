// Scores keys and selects the best, without storing a score.
//
// A warp takes one group, and a block's warps share the keys that stream through shared memory.
// Three passes recompute the logits on tensor cores: the first finds each query mean's softmax
// total, the second a histogram of the scores and so their threshold, and the third emits bits.
//
// Products are keys by query means. The lanes of a quad hold one quarter of the group each, so a
// quarter's maximum needs no shuffle, and the last two passes take one exponential a quarter.

#include <algorithm>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/select_keys.h"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kMaxWarps = 12;
constexpr int kStageBytes = 16 * 1024;
constexpr int kHistogramBytes = kScoreLevels * sizeof(int);

// Streams one head's keys through two stages, and multiplies them with a warp's query means.
// kSlots is how many means a quarter can hold.
template <int kRank, int kSlots>
class Scorer {
 public:
  static constexpr int kPieces = kRank / 8;  // 16 bytes each.
  static constexpr int kStageKeys = kStageBytes / 16 / kPieces;
  // Keys are taken in words of 32, this many words at once.
  static constexpr int kWords = kStageKeys >= 128 ? 4 : 2;

  // [word][key of this lane's quad][slot]. Lane 4 r + t has the keys 4 r to 4 r + 3.
  using Logits = float[kWords][4][kSlots];

  DSV_DEVICE Scorer(const SelectionProblem& problem, uint32_t stages, int group)
      : problem_(problem), stages_(stages), group_(group) {
#pragma unroll
    for (int tile = 0; tile < kSlots / 2; ++tile) {
      const int column = Lane() / 4;
      const int mean = MeanAt(column / 2, 2 * tile + column % 2);
      const auto* row = reinterpret_cast<const uint32_t*>(
          RowOf(problem.query_means, blockIdx.z, blockIdx.y, max(mean, 0)));
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        means_[tile][piece] = mean < 0 ? 0 : row[4 * piece + QuadLane()];
      }
    }
  }

  // The query mean in a quarter's slot, or -1.
  DSV_DEVICE int MeanAt(int quarter, int slot) const {
    const int per_group = problem_.group_size / kQueryRun;
    const int per_quarter = (per_group + 3) / 4;
    const int within = quarter * per_quarter + slot;
    const int mean = group_ * per_group + within;
    return slot < per_quarter && within < per_group && mean < problem_.means ? mean : -1;
  }

  // Calls visit(first key, logits + offsets) until every key is seen. The whole block must call it.
  template <typename Visit>
  DSV_DEVICE void Pass(const float (&offsets)[kSlots], const Visit& visit) const {
    __syncthreads();
    Fill(0, 0);
    for (int first = 0, stage = 0; first < problem_.keys; first += kStageKeys, stage ^= 1) {
      WaitForCopies();
      __syncthreads();
      if (first + kStageKeys < problem_.keys) Fill(first + kStageKeys, stage ^ 1);
      if (group_ >= problem_.groups) continue;
      for (int key = 0; key < min(kStageKeys, problem_.keys - first); key += 32 * kWords) {
        Logits logits;
#pragma unroll
        for (int word = 0; word < kWords; ++word)
          Multiply(stage, key + 32 * word, offsets, logits[word]);
        visit(first + key, logits);
      }
    }
  }

 private:
  // Within a word, keys are transposed 8 x 4 for the layout of Logits, and swizzled so that
  // neither the copies nor the matrix loads collide in a bank.
  DSV_DEVICE uint32_t Address(int stage, int word_start, int key, int piece) const {
    const int position = key % 4 * 8 + (key / 4 ^ (key % 4 * 2 + piece % 2));
    return stages_ + stage * kStageBytes + (piece * kStageKeys + word_start + position) * 16;
  }

  DSV_DEVICE void Fill(int first, int stage) const {
    for (int at = threadIdx.x; at < kStageKeys * kPieces; at += blockDim.x) {
      const int key = at / kPieces, piece = at % kPieces;
      const char* row =
          RowOf(problem_.key_rows, blockIdx.z, blockIdx.y, min(first + key, problem_.keys - 1));
      Copy16(Address(stage, key / 32 * 32, key % 32, piece), row + 16 * piece);
    }
  }

  DSV_DEVICE void Multiply(int stage, int word_start, const float (&offsets)[kSlots],
                           float (&logits)[4][kSlots]) const {
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
      float sums[kSlots / 2][4];
#pragma unroll
      for (int i = 0; i < 2 * kSlots; ++i) sums[i / 4][i % 4] = offsets[i / 4 * 2 + i % 2];
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        uint32_t keys[4];
        LoadMatrices(keys, Address(stage, word_start, Lane() % 8 * 4 + pair + Lane() / 8 % 2,
                                   piece + Lane() / 16));
#pragma unroll
        for (int tile = 0; tile < kSlots / 2; ++tile)
          WarpMma(sums[tile], keys, means_[tile] + piece);
      }
#pragma unroll
      for (int i = 0; i < 2 * kSlots; ++i)
        logits[pair + i % 4 / 2][i / 4 * 2 + i % 2] = sums[i / 4][i % 4];
    }
  }

  const SelectionProblem& problem_;
  uint32_t stages_;
  int group_;
  uint32_t means_[kSlots / 2][kPieces];
};

// Sets each slot's offset to what makes its logits log-probabilities, before scaling.
template <int kRank, int kSlots>
DSV_DEVICE void Normalise(const SelectionProblem& problem, const Scorer<kRank, kSlots>& scorer,
                          float (&offsets)[kSlots]) {
  constexpr int kValues = 4 * Scorer<kRank, kSlots>::kWords;
  const float to_base2 = problem.scale * kLog2E;
  float peaks[kSlots], totals[kSlots] = {};
  for (float& peak : peaks) peak = kLowestLogit;

  const float none[kSlots] = {};
  scorer.Pass(none, [&](int first, auto& logits) {
    if (first + 8 * kValues > problem.keys) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if (first + i / 4 * 32 + Lane() / 4 * 4 + i % 4 < problem.keys) continue;
        for (float& logit : logits[i / 4][i % 4]) logit = -kInfinity;
      }
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      float peak = logits[0][0][slot];
#pragma unroll
      for (int i = 1; i < kValues; ++i) peak = fmaxf(peak, logits[i / 4][i % 4][slot]);
      peak = fmaxf(peaks[slot], peak * to_base2);
      totals[slot] *= Exp2(peaks[slot] - peak);
      peaks[slot] = peak;
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        totals[slot] += Exp2(fmaf(logits[i / 4][i % 4][slot], to_base2, -peak));
    }
  });

#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    float peak = peaks[slot];
    for (int lanes = 4; lanes < 32; lanes *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, lanes));
    float total = totals[slot] * Exp2(peaks[slot] - peak);
    for (int lanes = 4; lanes < 32; lanes *= 2) total += __shfl_xor_sync(kAllLanes, total, lanes);
    offsets[slot] =
        scorer.MeanAt(QuadLane(), slot) < 0 ? -kInfinity : -(peak + log2f(total)) / to_base2;
  }
}

// The level of the score of the word's key that has this lane's number.
template <int kSlots>
DSV_DEVICE int LevelOf(const float (&logits)[4][kSlots], float to_base2) {
  float quarter[4];
#pragma unroll
  for (int key = 0; key < 4; ++key) {
    float best = logits[key][0];
#pragma unroll
    for (int slot = 1; slot < kSlots; ++slot) best = fmaxf(best, logits[key][slot]);
    quarter[key] = Exp2(best * to_base2);
  }
  const float score = QuadSums(quarter);
  // fmaxf also turns NaN into the lowest score.
  const float lowest = __int_as_float(kLowestScoreBits << 16);
  return min((__float_as_int(fmaxf(score, lowest)) >> 16) - kLowestScoreBits, kScoreLevels - 2);
}

// Every key above `level` is selected, and the first `ties` at it.
struct Threshold {
  int level, ties;
};

DSV_DEVICE Threshold FindThreshold(const int* histogram, int wanted) {
  int top = kScoreLevels - 1;
  for (;; top -= 32) {
    const int count = __reduce_add_sync(kAllLanes, histogram[top - Lane()]);
    if (count >= wanted) break;
    wanted -= count;
  }
  for (; histogram[top] < wanted; --top) wanted -= histogram[top];
  return {top, wanted};
}

template <int kRank, int kSlots>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    SelectKernel(const __grid_constant__ SelectionProblem problem) {
  constexpr int kWords = Scorer<kRank, kSlots>::kWords;
  extern __shared__ __align__(128) char memory[];
  const int warp = Uniform(threadIdx.x / 32);
  const int group = blockIdx.x * (blockDim.x / 32) + warp;
  const Scorer<kRank, kSlots> scorer(problem, SharedAddress(memory), group);
  int* histogram = reinterpret_cast<int*>(memory + 2 * kStageBytes + warp * kHistogramBytes);
  for (int at = Lane(); at < kScoreLevels / 4; at += 32)
    reinterpret_cast<int4*>(histogram)[at] = {};

  float offsets[kSlots];
  Normalise(problem, scorer, offsets);

  const int first_own = (problem.first_group + group) * problem.group_size;
  const auto level_of = [&](int word_start, const float(&logits)[4][kSlots]) {
    const int level = LevelOf(logits, problem.scale * kLog2E);
    return static_cast<unsigned>(word_start - first_own) < problem.group_size ? kScoreLevels - 1
                                                                              : level;
  };
  scorer.Pass(offsets, [&](int first, const auto& logits) {
    int levels[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      levels[word] = level_of(first + 32 * word, logits[word]);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (first + 32 * word + Lane() < problem.keys) atomicAdd(histogram + levels[word], 1);
    }
  });

  __syncwarp();
  Threshold threshold =
      FindThreshold(histogram, group < problem.groups ? problem.key_counts[blockIdx.y] : 0);
  const int64_t row = (int64_t{blockIdx.z} * problem.heads + blockIdx.y) * problem.groups + group;
  auto* bits = reinterpret_cast<uint32_t*>(problem.selection + row * problem.runs);
  scorer.Pass(offsets, [&](int first, const auto& logits) {
    uint32_t own_word = 0;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int start = first + 32 * word;
      const int scored = level_of(start, logits[word]);
      const int level = start + Lane() < problem.keys ? scored : -1;
      const uint32_t tied = __ballot_sync(kAllLanes, level == threshold.level);
      const bool wins_tie = __popc(tied & ((1u << Lane()) - 1)) < threshold.ties;
      threshold.ties -= __popc(tied);
      const uint32_t selected = __ballot_sync(kAllLanes, level + wins_tie > threshold.level);
      if (Lane() == word) own_word = selected;
    }
    const int at = first / 32 + Lane();
    if (Lane() < kWords && at < 2 * problem.runs) bits[at] = own_word;
  });
}

template <int kRank>
cudaError_t LaunchFor(const SelectionProblem& problem, cudaStream_t stream) {
  // As few rounds over the multiprocessors as fit, with the groups spread evenly over them.
  const int most =
      std::min(kMaxWarps, (problem.max_shared_bytes - 2 * kStageBytes) / kHistogramBytes);
  const int64_t groups = int64_t{problem.batch} * problem.heads * problem.groups;
  const int64_t rounds = CeilDiv(groups, most * problem.multiprocessors);
  const int warps =
      std::clamp<int>(CeilDiv(groups, rounds * problem.multiprocessors), std::min(4, most), most);
  return Launch(problem.group_size > 128 ? SelectKernel<kRank, 4> : SelectKernel<kRank, 2>,
                dim3(CeilDiv(problem.groups, warps), problem.heads, problem.batch), 32 * warps,
                2 * kStageBytes + warps * kHistogramBytes, stream, problem);
}

}  // namespace

cudaError_t SelectKeys(const SelectionProblem& problem, cudaStream_t stream) {
  switch (problem.rank) {
    case 16:
      return LaunchFor<16>(problem, stream);
    case 32:
      return LaunchFor<32>(problem, stream);
    case 64:
      return LaunchFor<64>(problem, stream);
    case 128:
      return LaunchFor<128>(problem, stream);
    default:
      return cudaErrorInvalidValue;
  }
}

}  // namespace dsv::kernels::cuda
