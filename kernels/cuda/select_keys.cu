// Scores keys and selects the best for each group of queries; kernels/selection.h defines the
// score. A query mean is the mean of 16 queries, and a key's level is its score cut to a small
// integer.
//
// A team of warps handles one group. A team is one warp, unless the groups are too few to fill the
// GPU. All teams in a block see the same keys, which stream through buffers (stages) in shared
// memory. A turn is one block's work on one group for each team.
//
// Two passes compute the logits on tensor cores. The first estimates each query mean's softmax
// denominator from a sample of the keys. The second finds each key's level, and a histogram of the
// levels gives the threshold. The levels stay in scratch memory until they are turned into bits.
//
// Each product has keys as rows and query means as columns. A lane holds four consecutive keys and
// one quarter of the group's means, so it can take a maximum over either without a shuffle. Taking
// a maximum first saves three quarters of the exponentials, which would otherwise limit the speed.
// The second pass has no branch, so each step's products overlap the previous step's arithmetic. A
// group's own tokens are raised to the top level afterwards.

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
// Teams of several warps need keys of this many channels. Wider keys leave a stage with too few
// keys to divide between the warps.
constexpr int kTeamRank = 16;
constexpr int kLargestTeam = 4;

// Several warps finish a stage before the next one arrives, so they need more stages in flight.
__host__ DSV_DEVICE constexpr int Stages(int team_warps) { return team_warps == 1 ? 2 : 4; }

// Streams one head's keys through the stages, and multiplies them with a warp's query means. kSlots
// is the largest number of means in a quarter of a group.
template <int kRank, int kSlots, int kTeam>
class Scorer {
 public:
  static constexpr int kPieces = kRank / 8;  // 16 bytes each.
  static constexpr int kStageKeys = kStageBytes / 16 / kPieces;
  // A word is 32 keys, and one step processes this many words.
  static constexpr int kWords = kStageKeys >= 128 ? 4 : 2;
  static constexpr int kStepKeys = 32 * kWords;
  static_assert(kStageKeys % (kTeam * kStepKeys) == 0);

  // [word][key of this lane's quad][slot]. Lane 4 r + t has the keys 4 r to 4 r + 3.
  using Logits = float[kWords][4][kSlots];

  // A team with no group only helps to copy the keys; its `places` are empty.
  DSV_DEVICE Scorer(const SelectionProblem& problem, uint32_t stages, int batch, int head,
                    int first_mean, Range places)
      : problem_(problem),
        keys_(HeadOf(problem.key_rows, batch, head)),
        stages_(stages),
        first_mean_(first_mean),
        mean_count_(
            max(0, min(int(CeilDiv(places.size(), kQueryRun)), problem.means - first_mean))) {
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

  // Returns the index of the query mean in this slot of this quarter, or -1 if the slot is empty.
  DSV_DEVICE int MeanAt(int quarter, int slot) const {
    const int per_group = problem_.group_size / kQueryRun;
    const int per_quarter = (per_group + 3) / 4;
    const int within = quarter * per_quarter + slot;
    return slot < per_quarter && within < mean_count_ ? first_mean_ + within : -1;
  }

  // Calls visit(first_key, logits + offsets, ragged) for each step over every kStride-th key of
  // `span`. Those keys are numbered from 0, and `ragged` says that the step runs past the last one.
  // The whole block must call this.
  template <int kStride, typename Visit>
  DSV_DEVICE void Pass(Range span, const float (&offsets)[kSlots], const Visit& visit) const {
    constexpr int kAhead = Stages(kTeam) - 1;
    const int keys = CeilDiv(span.size(), kStride);
    const char* rows = keys_ + int64_t{span.begin} * problem_.key_rows.row_stride;
    __syncthreads();
    for (int ahead = 0; ahead < kAhead; ++ahead) Fill(rows, ahead * kStageKeys, keys, kStride);
    for (int first = 0; first < keys; first += kStageKeys) {
      WaitForCopyBatches<kAhead - 1>();
      __syncthreads();
      Fill(rows, first + kAhead * kStageKeys, keys, kStride);
      if (mean_count_ == 0) continue;

      const auto step = [&](int key, auto ragged) {
        Logits logits;
#pragma unroll
        for (int word = 0; word < kWords; ++word)
          Multiply(WordAt(first, key + 32 * word), offsets, logits[word]);
        visit(first + key, logits, ragged);
      };
      const int end = min(kStageKeys, keys - first);
      int key = member_ * kStepKeys;
      if (end == kStageKeys) {
#pragma unroll
        for (int i = 0; i < kStageKeys; i += kTeam * kStepKeys) step(key + i, std::false_type());
        continue;
      }
#pragma unroll 1
      for (; key + kStepKeys <= end; key += kTeam * kStepKeys) step(key, std::false_type());
      if (key < end) step(key, std::true_type());
    }
  }

 private:
  // Returns the address of key `within`, in the stage whose keys start at `first`.
  DSV_DEVICE uint32_t WordAt(unsigned first, int within) const {
    return stages_ + first / kStageKeys % Stages(kTeam) * kStageBytes + within * 16;
  }

  // Within a word, keys are transposed 8 x 4 for the layout of Logits, and swizzled so that neither
  // the copies nor the matrix loads have bank conflicts.
  static DSV_DEVICE uint32_t Within(unsigned key, unsigned piece) {
    return (piece * kStageKeys + key % 4 * 8 + (key / 4 ^ (key % 4 * 2 + piece % 2))) * 16;
  }

  // Issues one batch of copies, which is empty if no keys remain. The last key pads a short stage.
  DSV_DEVICE void Fill(const char* rows, int first, int keys, int stride) const {
    for (int word = threadIdx.x / 32 * 32; word < kStageKeys && first < keys; word += blockDim.x) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const unsigned key = i * (32 / kPieces) + threadIdx.x % 32 / kPieces,
                       piece = threadIdx.x % kPieces;
        const uint32_t row = min(first + word + key, keys - 1) * stride;
        Copy16(WordAt(first, word) + Within(key, piece),
               rows + 16 * piece + uint64_t{row} * problem_.key_rows.row_stride);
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
  int first_mean_, mean_count_;
  const int member_ = kTeam == 1 ? 0 : Uniform(threadIdx.x / 32 % kTeam);
  uint32_t means_[kSlots / 2][kPieces];
};

// Combines each warp's log-sum-exp into the log-sum-exp over its whole team. The whole block must
// call this between the two passes, because it uses the stages as scratch memory.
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

// Sets each slot's offset, which is added to its unscaled logits to normalise their weights.
template <int kRank, int kSlots, int kTeam>
DSV_DEVICE void Normalise(const SelectionProblem& problem, const QuerySegment& segment,
                          const Scorer<kRank, kSlots, kTeam>& scorer, float (&offsets)[kSlots]) {
  constexpr int kWords = Scorer<kRank, kSlots, kTeam>::kWords;
  const float to_base2 = problem.scale * kLog2E;
  float peaks[kSlots], totals[kSlots] = {};
  for (float& peak : peaks) peak = kLowestLogit;

  const float none[kSlots] = {};
  int sampled;
  const auto add = [&](int first, const auto& logits, auto ragged) {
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
    // The subtracted maxima are updated only if a sum nears overflow, which is rare after one step.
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
  };
  for (int span = 0; span < segment.span_count; ++span) {
    sampled = CeilDiv(segment.spans[span].keys.size(), kSampleStride);
    scorer.template Pass<kSampleStride>(segment.spans[span].keys, none, add);
  }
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

// The largest weight that a key has in this lane's quarter of the group.
template <int kSlots>
DSV_DEVICE uint32_t QuarterWeight(const float (&logits)[kSlots], float to_base2) {
  // As an unsigned integer, the largest negative logit is the smallest, and one instruction takes
  // the minimum of three. A positive logit is smaller still, and its weight is always clamped to 1.
  uint32_t best = min(__float_as_uint(logits[0]), __float_as_uint(logits[1]));
  if constexpr (kSlots == 4)
    best = __vimin3_u32(best, __float_as_uint(logits[2]), __float_as_uint(logits[3]));
  return __float_as_uint(__saturatef(Exp2(__uint_as_float(best) * to_base2)));
}

// Returns the score of key number Lane() in each of two words. Multiplying by a matrix of zeros and
// ones gives lane t of a quad the sum of the four quarters' weights for key t. This tf32 product
// keeps 11 bits of each term, which is enough because the levels keep only 8.
template <int kSlots>
DSV_DEVICE float2 ScoresOf(const float (&first)[4][kSlots], const float (&second)[4][kSlots],
                           float to_base2) {
  const auto picks = [](int key) { return __float_as_uint(Lane() / 4 == 2 * key ? 1.0f : 0.0f); };
  float sums[4] = {};
#pragma unroll
  for (int key = 0; key < 4; key += 2) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(QuarterWeight(first[key], to_base2)), "r"(QuarterWeight(second[key], to_base2)),
          "r"(QuarterWeight(first[key + 1], to_base2)),
          "r"(QuarterWeight(second[key + 1], to_base2)), "r"(picks(key)), "r"(picks(key + 1)));
  }
  return {sums[0], sums[2]};
}

DSV_DEVICE int LevelOf(float score) {
  // Adds, and clamps both ways, in one instruction.
  return __viaddmin_s32_relu(__float_as_uint(score) >> 16, -kLowestScoreBits, kScoreLevels - 2);
}

// The selection is every key above `level`, and the first `ties` keys at that level.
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

// Returns a mask of which of 64 keys are at `level` or above. pairs[i] holds keys i and 32 + i.
DSV_DEVICE uint64_t AtLeast(const uint32_t (&pairs)[32], int level) {
  uint32_t bits[2] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    // The addition sets the top bit of a 16-bit half exactly when that half is at least `level`.
    bits[i / 16] = bits[i / 16] >> 1 | ((pairs[i] + (0x8000 - level) * 0x10001u) & 0x80008000);
  }
  return uint64_t{__byte_perm(bits[0], bits[1], 0x7632)} << 32 |
         __byte_perm(bits[0], bits[1], 0x5410);
}

// Returns the number of level pairs stored for a range of keys, padded to a multiple of 128 keys.
DSV_DEVICE int PairsOf(Range span) { return CeilDiv(span.size(), 128) * 64; }

// Sets the bits of the 64 keys from `first_key`, in a row of the selection.
DSV_DEVICE void SetBits(const SelectionProblem& problem, int64_t* selection, unsigned first_key,
                        uint64_t bits) {
  auto* word = reinterpret_cast<unsigned long long*>(selection) + first_key / 64;
  if (!problem.cleared) return void(*word = bits);
  const unsigned shift = first_key % 64;
  if (bits << shift != 0) atomicOr(word, bits << shift);
  if (shift > 0 && bits >> (64 - shift) != 0) atomicOr(word + 1, bits >> (64 - shift));
}

// Writes the selection's bits for one range of keys, and subtracts the ties that it selects from
// `threshold.ties`. Each lane handles 64 keys at a time.
DSV_DEVICE void Emit(const SelectionProblem& problem, Range span, const uint32_t* levels,
                     Threshold& threshold, int64_t* selection) {
  const int runs = CeilDiv(span.size(), kKeyRun);
  for (int run = Lane(); run - Lane() < runs; run += 32) {
    uint64_t above = 0, tied = 0;
    if (run < runs) {
      uint32_t pairs[32];
#pragma unroll
      for (int i = 0; i < 32; i += 4) {
        const uint4 four = *reinterpret_cast<const uint4*>(levels + 32 * run + i);
        pairs[i] = four.x, pairs[i + 1] = four.y, pairs[i + 2] = four.z, pairs[i + 3] = four.w;
      }
      const uint64_t present = ~uint64_t{0} >> max(0, (run + 1) * int{kKeyRun} - span.size());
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
    if (run < runs) SetBits(problem, selection, span.begin + run * kKeyRun, above | tied);
  }
}

// Writes to `own_keys` the key of each query's own token, or -1 if there is none. Sorting moves a
// query only within its cell of kCell tokens, so only that cell is searched. One warp calls this.
DSV_DEVICE void FindOwnKeys(const SelectionProblem& problem, const QuerySegment& segment,
                            int head_index, Range group, int* own_keys) {
  const int offset = segment.key_offset, first_key = group.begin + offset;
  const Range within = segment.own_segment;
  const bool in_place = problem.query_places == nullptr;
  for (int at = Lane(); at < group.size(); at += 32) own_keys[at] = in_place ? first_key + at : -1;
  __syncwarp();
  if (in_place) return;
  const int cell = first_key - (first_key - within.begin) % kCell;
  const int end = min(min(cell + int{kCell}, within.end) - offset, problem.placed);
  const int* places = problem.query_places + int64_t{head_index} * problem.placed;
  constexpr int kInFlight = 16;
  for (int first = max(cell - offset, 0) + Lane(); first < end; first += 32 * kInFlight) {
    unsigned distance[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      distance[i] = __ldg(places + min(first + 32 * i, end - 1)) - group.begin;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // `query_places` may be offset by any whole number of cells.
      const int at = distance[i] % kCell;
      if (at < group.size() && first + 32 * i < end) own_keys[at] = first + 32 * i + offset;
    }
  }
  __syncwarp();
}

// Raises the group's own keys in `span` to the top level. One whole warp must call this.
DSV_DEVICE void RaiseOwnKeys(const int* own_keys, int count, Range span, int* histogram,
                             uint32_t* levels) {
  constexpr int kMostOwn = 256 / 32;
  uint16_t* entries[kMostOwn];
  int before[kMostOwn];
#pragma unroll
  for (int i = 0; i < kMostOwn; ++i) {
    const int at = 32 * i + Lane();
    const unsigned key = (at < count ? own_keys[at] : -1) - span.begin;
    entries[i] = reinterpret_cast<uint16_t*>(levels + key / 64 * 32 + key % 32) + key / 32 % 2;
    before[i] = key < span.size() ? *entries[i] : -1;
  }
#pragma unroll
  for (int i = 0; i < kMostOwn; ++i) {
    if (before[i] < 0) continue;
    atomicSub(histogram + before[i], 1);
    atomicAdd(histogram + kScoreLevels - 1, 1);
    *entries[i] = kScoreLevels - 1;
  }
}

// Finds the levels of a span's keys, and counts them in `histogram`. `weights` may be null.
template <int kRank, int kSlots, int kTeam>
DSV_DEVICE void FindLevels(const Scorer<kRank, kSlots, kTeam>& scorer, Range span,
                           const float (&offsets)[kSlots], float to_base2, const float* weights,
                           int* histogram, uint32_t* levels) {
  using Own = Scorer<kRank, kSlots, kTeam>;
  constexpr int kWords = Own::kWords;
  const bool weighted = weights != nullptr;
  const float* lane_weights = weights + span.begin + Lane();
  const int left = span.size() - Lane();
  // Each lane loads its weights one step before it needs them.
  float ahead[kWords];
  const auto read_weights = [&](int first) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      ahead[word] =
          weighted && 32 * word < left - first ? __ldg(lane_weights + first + 32 * word) : 1;
    }
  };
  read_weights(threadIdx.x / 32 % kTeam * Own::kStepKeys);
  scorer.template Pass<1>(span, offsets, [&](int first, const auto& logits, auto ragged) {
    int level[kWords];
#pragma unroll
    for (int word = 0; word < kWords; word += 2) {
      const float2 scores = ScoresOf(logits[word], logits[word + 1], to_base2);
      level[word] = LevelOf(scores.x * ahead[word]);
      level[word + 1] = LevelOf(scores.y * ahead[word + 1]);
    }
    read_weights(first + kTeam * Own::kStepKeys);
    uint32_t* pairs = levels + Lane() + static_cast<unsigned>(first) / 2;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (!ragged || first + 32 * word < left) atomicAdd(histogram + level[word], 1);
      if (word % 2) pairs[word / 2 * 32] = level[word - 1] + (level[word] << 16);
    }
  });
}

__host__ DSV_DEVICE int TurnsPerHead(const SelectionProblem& problem, const QuerySegment& segment,
                                     int teams) {
  return CeilDiv(segment.places.size(), problem.group_size * teams);
}

template <int kRank, int kSlots, int kTeam>
DSV_DEVICE void TakeTurn(const SelectionProblem& problem, int turn) {
  extern __shared__ __align__(128) char memory[];
  const QuerySegment& segment =
      problem.segments.Find(turn, [](const QuerySegment& row) { return row.first_turn; });
  const int per_head = TurnsPerHead(problem, segment, problem.teams);
  const int head_index = (turn - segment.first_turn) / per_head;
  const int batch = head_index / problem.heads, head = head_index % problem.heads;
  const int team = Uniform(threadIdx.x / (32 * kTeam));
  const bool leads = threadIdx.x / 32 % kTeam == 0;
  // The segment's groups are assigned to its turns round-robin.
  const int within = team * per_head + (turn - segment.first_turn) % per_head;
  const int group = segment.first_group + within;
  const Range places = segment.PlacesOf(group, problem.group_size);

  const Scorer<kRank, kSlots, kTeam> scorer(
      problem, SharedAddress(memory), batch, head,
      segment.first_mean + within * (problem.group_size / kQueryRun), places);
  int* histogram =
      reinterpret_cast<int*>(memory + Stages(kTeam) * kStageBytes + team * kHistogramBytes);
  uint32_t* levels =
      problem.levels + (int64_t{blockIdx.x} * problem.teams + team) * LevelPairs(problem);
  for (int at = Lane(); leads && at < kScoreLevels / 4; at += 32)
    reinterpret_cast<int4*>(histogram)[at] = {};

  float offsets[kSlots];
  Normalise(problem, segment, scorer, offsets);
  const float* weights = problem.key_weights == nullptr
                             ? nullptr
                             : problem.key_weights + int64_t{head_index} * problem.keys;
  for (int span = 0, pairs = 0; span < segment.span_count; ++span) {
    const Range keys = segment.spans[span].keys;
    FindLevels(scorer, keys, offsets, problem.scale * kLog2E, weights, histogram, levels + pairs);
    pairs += PairsOf(keys);
  }

  __syncthreads();
  if (!leads || places.size() <= 0) return;
  // The stages are free until the next turn.
  int* own_keys = reinterpret_cast<int*>(memory) + team * problem.group_size;
  FindOwnKeys(problem, segment, head_index, places, own_keys);
  for (int span = 0, pairs = 0; span < segment.span_count; ++span) {
    RaiseOwnKeys(own_keys, places.size(), segment.spans[span].keys, histogram, levels + pairs);
    pairs += PairsOf(segment.spans[span].keys);
  }
  __syncwarp();
  const int wanted = problem.segments.count == 1
                         ? problem.key_counts[head]
                         : problem.segment_counts[segment.index * problem.heads + head];
  Threshold threshold = FindThreshold(histogram, wanted);
  __syncwarp();  // All lanes must finish reading the histogram before the next turn clears it.
  int64_t* row = problem.selection + (int64_t{head_index} * problem.groups + group) * problem.runs;
  for (int span = 0; span < segment.span_count; ++span) {
    Emit(problem, segment.spans[span].keys, levels, threshold, row);
    levels += PairsOf(segment.spans[span].keys);
  }
}

template <int kRank, int kSlots, int kTeam>
__global__ void __launch_bounds__(32 * kMaxWarps, 1)
    SelectKernel(const __grid_constant__ SelectionProblem problem) {
  // Turns are sorted longest first, so odd rounds assign them in reverse to balance the load.
  for (int round = 0; round * gridDim.x < problem.turns; ++round) {
    const int turn = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (turn < problem.turns) TakeTurn<kRank, kSlots, kTeam>(problem, turn);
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

// Sets each segment's `first_turn`, given `teams` teams in a block. Returns the number of turns.
int NumberTurns(const SelectionProblem& problem, std::vector<QuerySegment>& segments, int teams) {
  int turns = 0;
  for (QuerySegment& segment : segments) {
    segment.first_turn = turns;
    turns += problem.batch * problem.heads * TurnsPerHead(problem, segment, teams);
  }
  return turns;
}

// Estimates how many keys the busiest block reads, by adding up the longest turn of each round.
int64_t KeysOfBusiestBlock(const std::vector<QuerySegment>& segments, int turns, int blocks) {
  int64_t keys = 0;
  auto segment = segments.begin();
  for (int turn = 0; turn < turns; turn += blocks) {
    while (segment + 1 != segments.end() && segment[1].first_turn <= turn) ++segment;
    keys += segment->keys;
  }
  return keys;
}

}  // namespace

void ChooseGrid(SelectionProblem& problem, std::vector<QuerySegment>& segments, int multiprocessors,
                int max_shared_bytes) {
  std::ranges::stable_sort(segments, std::greater(), &QuerySegment::keys);
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (int team = 1; team <= (problem.rank == kTeamRank ? kLargestTeam : 1); team *= 2) {
    const int most_teams = (max_shared_bytes - Stages(team) * kStageBytes) / kHistogramBytes;
    // A multiprocessor waits for the busiest of its four schedulers, so try multiples of 4 warps.
    for (int warps = 4; warps <= std::min(kMaxWarps, team * most_teams); warps += 4) {
      const int turns = NumberTurns(problem, segments, warps / team);
      // The + 4 models latency that few warps cannot hide; the + 1 models a team's barriers.
      const int64_t cost =
          KeysOfBusiestBlock(segments, turns, multiprocessors) * ((warps + 4) / team + (team > 1));
      if (cost >= best_cost) continue;
      best_cost = cost;
      problem.team_warps = team;
      problem.teams = warps / team;
    }
  }
  problem.turns = NumberTurns(problem, segments, problem.teams);
  problem.blocks = std::min(problem.turns, multiprocessors);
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
