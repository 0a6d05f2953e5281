// Scores keys and selects the best, in one kernel.
//
// A team of warps takes one group, and a block's teams share the keys that stream through shared
// memory. A team is one warp, unless the groups are too few to fill the GPU.
//
// Two passes compute the logits on tensor cores: the first finds each query mean's total weight
// over a sample of the keys, and the second each key's level and their histogram, which gives the
// threshold. The levels wait in scratch memory, one row for each resident team, until they are
// turned into bits.
//
// Products are keys by query means. A lane holds four consecutive keys, and each lane of a quad one
// quarter of the group, so neither maximum needs a shuffle. Each leaves a quarter of the
// exponentials, which would otherwise bound the kernel.

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/select_keys.h"
#include "kernels/runs.h"

namespace dsv::kernels::cuda {
namespace {

constexpr int kMaxWarps = 12;
constexpr int kStageBytes = 16 * 1024;
constexpr int kHistogramBytes = kScoreLevels * sizeof(int);
// A team's warps take a stage's steps in turn, and only the narrowest keys make enough steps.
constexpr int kTeamRank = 16;
constexpr int kLargestTeam = 4;

// A team is through a stage sooner than the next arrives, so it looks further ahead.
__host__ DSV_DEVICE constexpr int Stages(int team_warps) { return team_warps == 1 ? 2 : 4; }

// Streams one head's keys through the stages, and multiplies them with a warp's query means.
// kSlots is how many means a quarter can hold.
template <int kRank, int kSlots, int kTeam>
class Scorer {
 public:
  static constexpr int kPieces = kRank / 8;  // 16 bytes each.
  static constexpr int kStageKeys = kStageBytes / 16 / kPieces;
  // Keys are taken in words of 32, this many words at once.
  static constexpr int kWords = kStageKeys >= 128 ? 4 : 2;
  static constexpr int kStepKeys = 32 * kWords;
  static_assert(kStageKeys % (kTeam * kStepKeys) == 0);

  // [word][key of this lane's quad][slot]. Lane 4 r + t has the keys 4 r to 4 r + 3.
  using Logits = float[kWords][4][kSlots];

  DSV_DEVICE Scorer(const SelectionProblem& problem, uint32_t stages, int batch, int head,
                    int group)
      : problem_(problem),
        keys_(HeadOf(problem.key_rows, batch, head)),
        stages_(stages),
        group_(group) {
#pragma unroll
    for (int tile = 0; tile < kSlots / 2; ++tile) {
      const int column = Lane() / 4;
      const int mean = MeanAt(column / 2, 2 * tile + column % 2);
      const auto* row =
          reinterpret_cast<const uint32_t*>(RowOf(problem.query_means, batch, head, max(mean, 0)));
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

  // Calls visit(first key, logits + offsets, whether keys past the last are among them) until the
  // team has seen every kStride-th key. The whole block must call it.
  template <int kStride, typename Visit>
  DSV_DEVICE void Pass(const float (&offsets)[kSlots], const Visit& visit) const {
    constexpr int kAhead = Stages(kTeam) - 1;
    const int keys = CeilDiv(problem_.keys, kStride);
    __syncthreads();
    for (int ahead = 0; ahead < kAhead; ++ahead) Fill(ahead * kStageKeys, keys, kStride);
    for (int first = 0; first < keys; first += kStageKeys) {
      WaitForCopyBatches<kAhead - 1>();
      __syncthreads();
      Fill(first + kAhead * kStageKeys, keys, kStride);
      if (group_ >= problem_.groups) continue;

      const auto step = [&](int key, auto ragged) {
        Logits logits;
#pragma unroll
        for (int word = 0; word < kWords; ++word)
          Multiply(WordAt(first, key + 32 * word), offsets, logits[word]);
        visit(first + key, logits, ragged);
      };
      const int end = min(kStageKeys, keys - first);
      int key = member_ * kStepKeys;
#pragma unroll 2
      for (; key + kStepKeys <= end; key += kTeam * kStepKeys) step(key, std::false_type());
      if (key < end) step(key, std::true_type());
    }
  }

 private:
  // In the stage whose keys start at `first`.
  DSV_DEVICE uint32_t WordAt(unsigned first, int within) const {
    return stages_ + first / kStageKeys % Stages(kTeam) * kStageBytes + within * 16;
  }

  // Within a word, keys are transposed 8 x 4 for the layout of Logits, and swizzled so that
  // neither the copies nor the matrix loads collide in a bank.
  static DSV_DEVICE uint32_t Within(unsigned key, unsigned piece) {
    return (piece * kStageKeys + key % 4 * 8 + (key / 4 ^ (key % 4 * 2 + piece % 2))) * 16;
  }

  // One batch of copies, empty if the keys have ended. Keys past the last repeat it.
  DSV_DEVICE void Fill(int first, int keys, int stride) const {
    for (int word = threadIdx.x / 32 * 32; word < kStageKeys && first < keys; word += blockDim.x) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const unsigned key = i * (32 / kPieces) + threadIdx.x % 32 / kPieces,
                       piece = threadIdx.x % kPieces;
        const uint32_t row = min(first + word + key, keys - 1) * stride;
        Copy16(WordAt(first, word) + Within(key, piece),
               keys_ + 16 * piece + uint64_t{row} * problem_.key_rows.row_stride);
      }
    }
    EndCopyBatch();
  }

  DSV_DEVICE void Multiply(uint32_t word, const float (&offsets)[kSlots],
                           float (&logits)[4][kSlots]) const {
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
      float sums[kSlots / 2][4];
#pragma unroll
      for (int i = 0; i < 2 * kSlots; ++i) sums[i / 4][i % 4] = offsets[i / 4 * 2 + i % 2];
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        uint32_t keys[4];
        LoadMatrices(keys, word + piece * kStageKeys * 16 +
                               Within(Lane() % 8 * 4 + pair + Lane() / 8 % 2, Lane() / 16));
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
  const char* keys_;
  uint32_t stages_;
  int group_;
  const int member_ = kTeam == 1 ? 0 : Uniform(threadIdx.x / 32 % kTeam);
  uint32_t means_[kSlots / 2][kPieces];
};

// Gives each lane the logarithm of its slots' totals over the team, from those over its own warp.
// The whole block must call it, between two passes: it borrows the stages.
template <int kTeam, int kSlots>
DSV_DEVICE void SumOverTeam(float (&logarithms)[kSlots]) {
  extern __shared__ __align__(128) char memory[];
  auto* by_thread = reinterpret_cast<float(*)[kSlots]>(memory);
  __syncthreads();
  for (int slot = 0; slot < kSlots; ++slot) by_thread[threadIdx.x][slot] = logarithms[slot];
  __syncthreads();
  const auto* team = by_thread + threadIdx.x / (32 * kTeam) * (32 * kTeam) + Lane();
  for (int slot = 0; slot < kSlots; ++slot) {
    float peak = kLowestLogit, total = 0;
    for (int i = 0; i < kTeam; ++i) peak = fmaxf(peak, team[32 * i][slot]);
    for (int i = 0; i < kTeam; ++i) total += Exp2(team[32 * i][slot] - peak);
    logarithms[slot] = peak + log2f(total);
  }
}

// Sets each slot's offset to what normalises its logits, before scaling.
template <int kRank, int kSlots, int kTeam>
DSV_DEVICE void Normalise(const SelectionProblem& problem,
                          const Scorer<kRank, kSlots, kTeam>& scorer, float (&offsets)[kSlots]) {
  constexpr int kWords = Scorer<kRank, kSlots, kTeam>::kWords;
  const float to_base2 = problem.scale * kLog2E;
  float peaks[kSlots], totals[kSlots] = {};
  for (float& peak : peaks) peak = kLowestLogit;

  const float none[kSlots] = {};
  const int sampled = CeilDiv(problem.keys, kSampleStride);
  scorer.template Pass<kSampleStride>(none, [&](int first, const auto& logits, auto ragged) {
    float best[kSlots][kWords], sums[kSlots];
    const auto sum_slot = [&](int slot) {
      sums[slot] = totals[slot];
      for (const float logit : best[slot]) sums[slot] += Exp2(fmaf(logit, to_base2, -peaks[slot]));
    };
    bool overflowing = false;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const auto& four = logits[word];
        const bool present = !ragged || first + 32 * word + Lane() / 4 * 4 < sampled;
        best[slot][word] = present ? fmaxf(fmaxf(four[0][slot], four[1][slot]),
                                           fmaxf(four[2][slot], four[3][slot]))
                                   : -kInfinity;
      }
      sum_slot(slot);
      overflowing |= sums[slot] > 0x1p64f;
    }
    // The peaks move only when they must, which is seldom after the first step.
    if (__any_sync(kAllLanes, overflowing)) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        float peak = peaks[slot];
        for (const float logit : best[slot]) peak = fmaxf(peak, logit * to_base2);
        totals[slot] *= Exp2(peaks[slot] - peak);
        peaks[slot] = peak;
        sum_slot(slot);
      }
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) totals[slot] = sums[slot];
  });
  float logarithms[kSlots];
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    float peak = peaks[slot];
    for (int lanes = 4; lanes < 32; lanes *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, lanes));
    float total = totals[slot] * Exp2(peaks[slot] - peak);
    for (int lanes = 4; lanes < 32; lanes *= 2) total += __shfl_xor_sync(kAllLanes, total, lanes);
    logarithms[slot] = peak + log2f(total);
  }
  if constexpr (kTeam > 1) SumOverTeam<kTeam>(logarithms);
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    offsets[slot] = scorer.MeanAt(QuadLane(), slot) < 0
                        ? -kInfinity
                        : -(logarithms[slot] + kSampleMarginBits) / to_base2;
  }
}

// The level of the score of the word's key that has this lane's number.
template <int kSlots>
DSV_DEVICE int LevelOf(const float (&logits)[4][kSlots], float to_base2, float weight, bool own) {
  float quarter[4];
#pragma unroll
  for (int key = 0; key < 4; ++key) {
    // The largest negative logit has the least bits, and the integer unit compares three at once.
    // Any positive one has less still, and all of those weigh 1.
    uint32_t best = min(__float_as_uint(logits[key][0]), __float_as_uint(logits[key][1]));
    if constexpr (kSlots == 4)
      best = __vimin3_u32(best, __float_as_uint(logits[key][2]), __float_as_uint(logits[key][3]));
    quarter[key] = __saturatef(Exp2(__uint_as_float(best) * to_base2));
  }
  const int bits = __float_as_uint(QuadSums(quarter) * weight) >> 16;
  // Adds, and clamps both ways, in one instruction.
  return __viaddmin_s32_relu(bits, own ? kScoreLevels : -kLowestScoreBits,
                             kScoreLevels - (own ? 1 : 2));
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

// The keys of a run whose level is at least `level`. Pair i holds the levels of keys i and 32 + i.
DSV_DEVICE uint64_t AtLeast(const uint32_t (&pairs)[32], int level) {
  uint32_t bits[2] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    // Each half's sum reaches its top bit just when that level is high enough.
    bits[i / 16] = bits[i / 16] >> 1 | ((pairs[i] + (0x8000 - level) * 0x10001u) & 0x80008000);
  }
  return uint64_t{__byte_perm(bits[0], bits[1], 0x7632)} << 32 |
         __byte_perm(bits[0], bits[1], 0x5410);
}

// Each lane takes a run at a time.
DSV_DEVICE void Emit(const SelectionProblem& problem, const uint32_t* levels, Threshold threshold,
                     int64_t* selection) {
  for (int run = Lane(); run - Lane() < problem.runs; run += 32) {
    uint64_t above = 0, tied = 0;
    if (run < problem.runs) {
      uint32_t pairs[32];
#pragma unroll
      for (int i = 0; i < 32; i += 4) {
        const uint4 four = *reinterpret_cast<const uint4*>(levels + 32 * run + i);
        pairs[i] = four.x, pairs[i + 1] = four.y, pairs[i + 2] = four.z, pairs[i + 3] = four.w;
      }
      const uint64_t present = ~uint64_t{0} >> max(0, (run + 1) * int{kKeyRun} - problem.keys);
      above = AtLeast(pairs, threshold.level + 1) & present;
      tied = AtLeast(pairs, threshold.level) & present & ~above;
    }
    int ties_so_far = __popcll(tied);
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, ties_so_far, distance);
      if (Lane() >= distance) ties_so_far += earlier;
    }
    const int surplus = ties_so_far - threshold.ties;
    if (surplus >= __popcll(tied)) tied = 0;
    for (int i = 0; i < surplus && tied != 0; ++i) tied ^= uint64_t{1} << (63 - __clzll(tied));
    threshold.ties -= __shfl_sync(kAllLanes, ties_so_far, 31);
    if (run < problem.runs) selection[run] = above | tied;
  }
}

template <int kRank, int kSlots, int kTeam>
DSV_DEVICE void SelectGroup(const SelectionProblem& problem, int batch, int head, int first_group) {
  constexpr int kWords = Scorer<kRank, kSlots, kTeam>::kWords;
  extern __shared__ __align__(128) char memory[];
  const int team = Uniform(threadIdx.x / (32 * kTeam));
  const bool leads = threadIdx.x / 32 % kTeam == 0;
  const int group = first_group + team;
  const Scorer<kRank, kSlots, kTeam> scorer(problem, SharedAddress(memory), batch, head, group);
  int* histogram =
      reinterpret_cast<int*>(memory + Stages(kTeam) * kStageBytes + team * kHistogramBytes);
  uint32_t* levels =
      problem.levels + (int64_t{blockIdx.x} * problem.teams + team) * LevelPairs(problem);
  for (int at = Lane(); leads && at < kScoreLevels / 4; at += 32)
    reinterpret_cast<int4*>(histogram)[at] = {};

  float offsets[kSlots];
  Normalise(problem, scorer, offsets);

  const int first_own = (problem.first_group + group) * problem.group_size;
  const int64_t head_index = int64_t{batch} * problem.heads + head;
  const int first_placed = problem.first_group * problem.group_size / kCell * kCell;
  const RowOrder places(problem.query_places, head_index, problem.placed);
  const float* weights = problem.key_weights + head_index * problem.keys;
  scorer.template Pass<1>(offsets, [&](int first, const auto& logits, auto ragged) {
    const auto key_of = [&](int word) {
      const int key = first + 32 * word + Lane();
      return ragged ? min(key, problem.keys - 1) : key;
    };
    bool own[kWords] = {};
    if ((first ^ first_own) < kCell) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const unsigned distance = places[key_of(word) - first_placed] - first_own;
        own[word] = distance % kCell < problem.group_size;
      }
    }
    int level[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const float weight = problem.key_weights == nullptr ? 1 : __ldg(weights + key_of(word));
      level[word] = LevelOf(logits[word], problem.scale * kLog2E, weight, own[word]);
    }
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (!ragged || first + 32 * word + Lane() < problem.keys)
        atomicAdd(histogram + level[word], 1);
      if (word % 2)
        levels[first / 2 + word / 2 * 32 + Lane()] = level[word - 1] + (level[word] << 16);
    }
  });

  kTeam == 1 ? __syncwarp() : __syncthreads();
  if (!leads || group >= problem.groups) return;
  const Threshold threshold = FindThreshold(histogram, problem.key_counts[head]);
  __syncwarp();  // The next group's first act is to clear the histogram.
  const int64_t row = (int64_t{batch} * problem.heads + head) * problem.groups + group;
  Emit(problem, levels, threshold, problem.selection + row * problem.runs);
}

template <int kRank, int kSlots, int kTeam>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    SelectKernel(const __grid_constant__ SelectionProblem problem) {
  const int per_head = CeilDiv(problem.groups, problem.teams);
  for (int index = blockIdx.x; index < problem.batch * problem.heads * per_head;
       index += gridDim.x) {
    SelectGroup<kRank, kSlots, kTeam>(problem, index / per_head / problem.heads,
                                      index / per_head % problem.heads,
                                      index % per_head * problem.teams);
  }
}

template <int kRank, int kTeam = 1>
cudaError_t LaunchFor(const SelectionProblem& problem, cudaStream_t stream) {
  if constexpr (kRank == kTeamRank && kTeam < kLargestTeam) {
    if (problem.team_warps > kTeam) return LaunchFor<kRank, 2 * kTeam>(problem, stream);
  }
  return Launch(
      problem.group_size > 128 ? SelectKernel<kRank, 4, kTeam> : SelectKernel<kRank, 2, kTeam>,
      problem.blocks, 32 * kTeam * problem.teams,
      Stages(kTeam) * kStageBytes + problem.teams * kHistogramBytes, stream, problem);
}

}  // namespace

void ChooseGrid(SelectionProblem& problem, int multiprocessors, int max_shared_bytes) {
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (int team = 1; team <= (problem.rank == kTeamRank ? kLargestTeam : 1); team *= 2) {
    const int most_teams = (max_shared_bytes - Stages(team) * kStageBytes) / kHistogramBytes;
    // Each round over the multiprocessors takes as long as its busiest scheduler, of four.
    for (int warps = 4; warps <= std::min(kMaxWarps, team * most_teams); warps += 4) {
      const int64_t blocks = problem.batch * problem.heads * CeilDiv(problem.groups, warps / team);
      // Fixed parts stand for the latency that few warps leave exposed, and for a team's barriers.
      const int64_t cost = CeilDiv(blocks, multiprocessors) * ((warps + 4) / team + (team > 1));
      if (cost >= best_cost) continue;
      best_cost = cost;
      problem.team_warps = team;
      problem.teams = warps / team;
      problem.blocks = std::min<int64_t>(blocks, multiprocessors);
    }
  }
}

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
