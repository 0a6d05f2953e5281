// The parts of attention that run in registers, and so are the same on every architecture.
// device.cuh describes the register layout. attention.h defines groups, lists, places and the tail.

#pragma once

#include "kernels/cuda/attention.h"
#include "kernels/cuda/device.cuh"

namespace dsv::kernels::cuda {

DSV_DEVICE int64_t HeadIndex(const AttentionProblem& problem, int batch, int head) {
  return int64_t{batch} * problem.heads + head;
}

DSV_DEVICE int64_t GroupIndex(const AttentionProblem& problem, int batch, int head, int group) {
  return HeadIndex(problem, batch, head) * problem.groups + group;
}

DSV_DEVICE RowOrder QueryOrder(const AttentionProblem& problem, int batch, int head) {
  return {problem.query_order, HeadIndex(problem, batch, head), problem.queries};
}

DSV_DEVICE RowOrder KeyOrder(const AttentionProblem& problem, int batch, int head) {
  return {problem.key_order, HeadIndex(problem, batch, head), problem.grid_keys};
}

DSV_DEVICE RowOrder KeyPlaces(const AttentionProblem& problem, int batch, int head) {
  return {problem.key_places, HeadIndex(problem, batch, head), problem.grid_keys};
}

DSV_DEVICE const QuerySegment& SegmentOf(const AttentionProblem& problem, int group) {
  return problem.segments.Find(group, [](const QuerySegment& row) { return row.first_group; });
}

DSV_DEVICE TailGains GainsOf(const AttentionProblem& problem, int batch, int head, int segment) {
  if (problem.tail_gains == nullptr) return {};
  return problem.tail_gains[(batch * problem.segments.count + segment) * problem.heads + head];
}

DSV_DEVICE ListExtent ExtentOf(const AttentionProblem& problem, int batch, int head, int group) {
  return problem.lists.extents[GroupIndex(problem, batch, head, group)];
}

DSV_DEVICE int* ListOf(const AttentionProblem& problem, int batch, int head, int group) {
  const KeyLists& lists = problem.lists;
  return lists.entries + lists.first_entry[head] +
         (int64_t{batch} * problem.groups + group) * lists.stride[head];
}

DSV_DEVICE float* BiasOf(const AttentionProblem& problem, int batch, int head, int group) {
  return problem.lists.bias + GroupIndex(problem, batch, head, group) * problem.lists.bias_stride;
}

// Finds the row that a list entry names, among one head's keys or values and their tail.
class EntryRows {
 public:
  static DSV_DEVICE EntryRows OfKeys(const AttentionProblem& problem, int batch, int head) {
    return {problem, problem.key, problem.tail_key, batch, head};
  }
  static DSV_DEVICE EntryRows OfValues(const AttentionProblem& problem, int batch, int head) {
    return {problem, problem.value, problem.tail_value, batch, head};
  }

  DSV_DEVICE const char* At(uint32_t entry, int byte) const {
    const bool is_key = entry < keys_;
    return (is_key ? rows_ : tail_) + byte + uint64_t{entry} * (is_key ? stride_ : tail_stride_);
  }

  // Like At, for an entry that is known to be a key and not part of the tail.
  DSV_DEVICE const char* KeyAt(uint32_t entry, int byte) const {
    return rows_ + byte + uint64_t{entry} * stride_;
  }

 private:
  DSV_DEVICE EntryRows(const AttentionProblem& problem, const Rows& rows, const Rows& tail,
                       int batch, int head)
      : rows_(HeadOf(rows, batch, problem.key_head[head])),
        tail_(HeadOf(tail, batch, head) - int64_t{problem.keys} * tail.row_stride),
        stride_(rows.row_stride),
        tail_stride_(tail.row_stride),
        keys_(problem.keys) {}

  const char* rows_;
  const char* tail_;
  uint32_t stride_, tail_stride_, keys_;
};

// Transposes within a quad (four adjacent lanes): word i of lane t becomes word t of lane i. This
// converts between 16-byte memory accesses and tensor-core fragments.
DSV_DEVICE void TransposeQuad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low | distance;
      const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? got : words[low];
      words[high] = upper ? words[high] : got;
    }
  }
}

// Loads a lane's two rows into a fragment. read(half, piece) must return the 16 bytes at index
// 4 * piece + QuadLane() of the lane's row number `half`.
template <int kSize, typename Read>
DSV_DEVICE void LoadFragment(uint32_t (&fragment)[kSize], const Read& read) {
  uint4 pieces[kSize / 4];
#pragma unroll
  for (int i = 0; i < kSize / 4; ++i) pieces[i] = read(i % 2, i / 2);
#pragma unroll
  for (int i = 0; i < kSize / 4; ++i) {
    uint32_t words[4] = {pieces[i].x, pieces[i].y, pieces[i].z, pieces[i].w};
    TransposeQuad(words);
#pragma unroll
    for (int j = 0; j < 4; ++j) fragment[8 * (i / 2) + 2 * j + i % 2] = words[j];
  }
}

// This lane's two queries. Rows past the group's last query read as zero and are not written.
struct QueryPair {
  int batch, head;
  int row[2];  // Negative past the last query.

  // Refers to the queries at `place` and `place` + 8, in a group that ends before `end`.
  DSV_DEVICE QueryPair(const AttentionProblem& problem, int batch, int head, int place, int end)
      : batch(batch), head(head) {
    const RowOrder order = QueryOrder(problem, batch, head);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      row[half] = place + 8 * half < end ? order[place + 8 * half] : -1;
  }

  DSV_DEVICE bool Valid(int half) const { return row[half] >= 0; }

  // Returns a row's index in a tensor that has one number for each query, such as the log-sum-exp.
  DSV_DEVICE int64_t Index(const AttentionProblem& problem, int half) const {
    return HeadIndex(problem, batch, head) * problem.query_rows + row[half];
  }

  // Reads a query's number. Returns `otherwise` past the last query, or if `numbers` is null.
  DSV_DEVICE float Read(const AttentionProblem& problem, const float* numbers, int half,
                        float otherwise) const {
    return Valid(half) && numbers != nullptr ? numbers[Index(problem, half)] : otherwise;
  }

  // Returns the share of each query's attention that goes to the tail.
  DSV_DEVICE float2 TailShares(const AttentionProblem& problem) const {
    const auto share = [&](int half) {
      const float tail = Read(problem, problem.tail_log_sum_exp, half, -kInfinity);
      const float whole = Read(problem, problem.log_sum_exp, half, 0);
      return tail == -kInfinity ? 0 : __expf(tail - whole);
    };
    return {share(0), share(1)};
  }

  DSV_DEVICE uint4* Piece(const Rows& rows, int half, int piece) const {
    return reinterpret_cast<uint4*>(RowOf(rows, batch, head, row[half])) + 4 * piece + QuadLane();
  }

  DSV_DEVICE uint4 Read(const Rows& rows, int half, int piece) const {
    return Valid(half) ? __ldg(Piece(rows, half, piece)) : uint4{};
  }

  template <int kSize>
  DSV_DEVICE void Load(const Rows& rows, uint32_t (&fragment)[kSize]) const {
    LoadFragment(fragment, [&](int half, int piece) { return Read(rows, half, piece); });
  }

  template <int kSize>
  DSV_DEVICE void Store(const Rows& rows, const float (&values)[kSize], float2 factors) const {
#pragma unroll
    for (int i = 0; i < kSize / 8; ++i) {
      const float factor = i % 2 ? factors.y : factors.x;
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int at = 16 * (i / 2) + 4 * j + 2 * (i % 2);
        words[j] = PackPair(values[at] * factor, values[at + 1] * factor);
      }
      TransposeQuad(words);
      if (Valid(i % 2)) *Piece(rows, i % 2, i / 2) = {words[0], words[1], words[2], words[3]};
    }
  }
};

// Adds each column's bias to logits whose columns are keys.
template <int kSize>
DSV_DEVICE void AddBias(float (&logits)[kSize], const float* bias) {
#pragma unroll
  for (int j = 0; j < kSize / 4; ++j) {
    const float2 pair = reinterpret_cast<const float2*>(bias)[4 * j + QuadLane()];
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[4 * j + i] += i % 2 ? pair.y : pair.x;
  }
}

// Returns whether element `index` of a lane's accumulator lies in the first `columns` columns.
DSV_DEVICE bool IsBefore(int index, int columns) {
  return index / 4 * 8 + index % 2 < columns - 2 * QuadLane();
}

// The online softmax of a lane's two rows.
//
// It subtracts a reference value a little above the row's maximum, and updates the reference only
// when a logit exceeds it. So most tiles need only a sign check, with no maximum and no rescaling.
// A key that dominates its row always updates the reference, which makes that key's weight a power
// of two and therefore exact in bf16.
class RunningSoftmax {
 public:
  // Turns a tile's logits into weights. Call Rescale before using the weights.
  template <int kSize>
  DSV_DEVICE void Advance(float (&logits)[kSize], float to_base2) {
    int signs[4] = {started_[0] && started_[1] ? -1 : 0, -1, -1, -1};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      logits[i] = fmaf(logits[i], to_base2, -reference_[i / 2 % 2]);
      signs[i / 2 % 4] &= __float_as_int(logits[i]);
    }
    moved_ = __any_sync(kAllLanes, (signs[0] & signs[1] & signs[2] & signs[3]) >= 0);
    if (moved_) MoveReference(logits);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      logits[i] = Exp2(logits[i]);
      total_[i / 2 % 2] += logits[i];
    }
  }

  // Call this after Advance if the tile's first `columns` columns are the tail or padding.
  template <int kSize>
  DSV_DEVICE void CountTail(const float (&weights)[kSize], int columns) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (IsBefore(i, columns)) tail_total_[i / 2 % 2] += weights[i];
    }
  }

  DSV_DEVICE float2 TailTotals() const {
    return {QuadSum(tail_total_[0]), QuadSum(tail_total_[1])};
  }

  template <int kSize>
  DSV_DEVICE void Rescale(float (&output)[kSize]) const {
    if (!moved_) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) output[i] *= correction_[i / 2 % 2];
  }

  template <int kSize>
  DSV_DEVICE void Store(const AttentionProblem& problem, const QueryPair& pair,
                        const float (&output)[kSize]) const {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = QuadSum(total_[half]), tail_total = QuadSum(tail_total_[half]);
      factors[half] = total == 0 ? 0 : __frcp_rn(total);
      float* to = QuadLane() == 0 ? problem.log_sum_exp : problem.tail_log_sum_exp;
      if (QuadLane() < 2 && to != nullptr && pair.Valid(half)) {
        to[pair.Index(problem, half)] =
            (reference_[half] + __log2f(QuadLane() == 0 ? total : tail_total)) * kLn2;
      }
    }
    pair.Store(problem.output, output, {factors[0], factors[1]});
  }

 private:
  static constexpr float kHeadroom = 5;

  template <int kSize>
  DSV_DEVICE void MoveReference(float (&logits)[kSize]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto logit = [&](int i) -> float& { return logits[4 * (i / 2) + 2 * half + i % 2]; };
      float peak = logit(0);
#pragma unroll
      for (int i = 1; i < kSize / 2; ++i) peak = fmaxf(peak, logit(i));
      peak = QuadMax(peak);
      const bool moves = started_[half] ? peak >= 0 : peak > -kInfinity;
      const float distance = moves ? peak + kHeadroom : 0;
#pragma unroll
      for (int i = 0; i < kSize / 2; ++i) logit(i) -= distance;
      correction_[half] = started_[half] ? Exp2(-distance) : 0;
      total_[half] *= correction_[half];
      tail_total_[half] *= correction_[half];
      reference_[half] += distance;
      started_[half] |= moves;
    }
  }

  float reference_[2] = {0, 0};  // Scaled, in base 2.
  float total_[2] = {0, 0};      // Over this lane's columns only.
  float tail_total_[2] = {0, 0};
  float correction_[2];
  bool started_[2] = {false, false};  // The row has had a logit above -inf.
  bool moved_;
};

// The values that the backward pass needs for a lane's two queries.
struct alignas(16) QueryStatistics {
  float logit_offset[2];  // Minus the base-2 log-sum-exp; -inf past the last query.
  float delta[2];         // The dot product of the output and its gradient.

  template <int kDim>
  static DSV_DEVICE QueryStatistics Of(const AttentionProblem& problem,
                                       const GradientBuffers& gradients, const QueryPair& pair) {
    QueryStatistics result;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      result.logit_offset[half] =
          -kLog2E * pair.Read(problem, problem.log_sum_exp, half, kInfinity);
      float dot = 0;
#pragma unroll
      for (int piece = 0; piece < kDim / 32; ++piece) {
        float output[8], upstream[8];
        Unpack(pair.Read(problem.output, half, piece), output);
        Unpack(pair.Read(gradients.output, half, piece), upstream);
#pragma unroll
        for (int i = 0; i < 8; ++i) dot = fmaf(output[i], upstream[i], dot);
      }
      result.delta[half] = dot;
    }
    for (float& delta : result.delta) delta = QuadSum(delta);
    return result;
  }

  template <int kSize>
  DSV_DEVICE void ToProbabilities(float (&logits)[kSize], float to_base2) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      logits[i] = Exp2(fmaf(logits[i], to_base2, logit_offset[i / 2 % 2]));
  }

  template <int kSize>
  DSV_DEVICE void ToLogitGradient(float (&gradient)[kSize],
                                  const float (&probabilities)[kSize]) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      gradient[i] = probabilities[i] * (gradient[i] - delta[i / 2 % 2]);
  }
};

DSV_DEVICE void AddFour(float* to, float4 values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values.x),
               "f"(values.y), "f"(values.z), "f"(values.w));
#else
  atomicAdd(to, values.x);
  atomicAdd(to + 1, values.y);
  atomicAdd(to + 2, values.z);
  atomicAdd(to + 3, values.w);
#endif
}

DSV_DEVICE float* SlopeGradientOf(const AttentionProblem& problem, const GradientBuffers& gradients,
                                  int batch, int head, int segment) {
  return gradients.slopes + (HeadIndex(problem, batch, head) * problem.segments.count + segment) *
                                problem.dim * problem.dim;
}

// A slope's gradient is stored in tiles of 16 x 8. Each tile has the order of a warp's accumulator,
// so that a warp's atomic adds cover whole cache lines.
DSV_DEVICE int SlopeGradientIndex(int dim, int row, int column) {
  const int lane = row % 8 * 4 + column % 8 / 2;
  return row / 16 * 16 * dim + column / 8 * 128 + 4 * lane + row / 8 % 2 * 2 + column % 2;
}

// Adds a warp's accumulator, whose 16 rows start at `row` and `column`, to a slope's gradient.
template <int kSize>
DSV_DEVICE void AddToSlopeGradient(float* gradient, int dim, int row, int column,
                                   const float (&sums)[kSize]) {
  float* own = gradient + SlopeGradientIndex(dim, row, column) + 4 * Lane();
#pragma unroll
  for (int i = 0; i < kSize; i += 4)
    AddFour(own + 32 * i, {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
}

DSV_DEVICE char* SumsOf(const AttentionProblem& problem, const GradientBuffers& gradients,
                        int batch, int head) {
  return gradients.sums + HeadIndex(problem, batch, head) * (problem.keys + problem.tail_rows) * 2 *
                              problem.dim * gradients.SumBytes();
}

}  // namespace dsv::kernels::cuda
