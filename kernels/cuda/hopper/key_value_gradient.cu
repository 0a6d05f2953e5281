// The keys' and values' gradients. A whole group's queries and output gradients stay in shared
// memory, so that each gathered row is added to the global sums once a group: those atomic adds
// are the backward pass's narrowest place.
//
// The consumers take tiles of 64 keys alternately and half a tile out of step, so that one adds its
// results while the other computes. Products are transposed, keys by queries, which leaves the
// probabilities in registers as the next product's operand.
//
// Registers of a consumer thread: two results of 64, logits 32, their gradient 32, 16 packed.

#include <algorithm>

#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/runs.h"

namespace dsv::kernels::cuda::hopper {
namespace {

constexpr int kTileKeys = kProductRows;
constexpr int kChunkQueries = 64;

using KeyTile = Tile<kTileKeys>;

// Results leave through shared memory as rows of the sums, 32 to a staging area. Odd rows lie 64
// bytes off even ones, so that a warp's stores spread over the banks.
constexpr int kSumBytes = 2 * kDim * sizeof(float);
constexpr int kSkewBytes = 64;
constexpr int kStagingBytes = 32 * kSumBytes + kSkewBytes;

struct KeysAndValues {
  KeyTile keys, values;
};

template <int kGroup>
struct Shared {
  Tile<kGroup> queries;
  Tile<kGroup> upstream;
  KeysAndValues first_tile;
  char first_skew[kSkewBytes];
  char spare_staging[kStagingBytes];
  float logit_offset[kGroup];
  float delta[kGroup];
  int next_piece[2];
  char second_skew[kSkewBytes];
  KeysAndValues second_tile;

  DSV_DEVICE KeysAndValues& TileOf(int warpgroup) {
    return warpgroup == 0 ? first_tile : second_tile;
  }
  // A tile that has been multiplied is its warpgroup's other staging area.
  DSV_DEVICE uint32_t OwnStaging(int warpgroup) {
    return SharedAddress(&TileOf(warpgroup)) - warpgroup * kSkewBytes;
  }
};

// Stages the row of this lane's quad, and starts adding it to `to`.
DSV_DEVICE void StartAdding(uint32_t staging, float* to, float factor, bool biased, int half,
                            float (&key_sums)[kDim / 2], float (&value_sums)[kDim / 2]) {
  const int quad = threadIdx.x % kWarpgroup / 4;
  const uint32_t row = staging + quad / 2 * kSumBytes + quad % 2 * (16 * kSumBytes + kSkewBytes);
  const auto stage = [&](int byte, const float* four) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(row + 16 * QuadLane() + byte),
                 "f"(four[0] * factor), "f"(four[1] * factor), "f"(four[4] * factor),
                 "f"(four[5] * factor)
                 : "memory");
  };
#pragma unroll
  for (int j = 0; j < kDim / 16; ++j) {
    stage(64 * j, key_sums + 8 * j + 2 * half);
    stage(64 * j + kSumBytes / 2, value_sums + 8 * j + 2 * half);
  }
  cutlass::arch::fence_view_async_shared();
  __syncwarp();
  // A row that was computed without its bias of -inf may hold anything.
  if (QuadLane() == 0 && factor != 0) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(row), "n"(kSumBytes)
        : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but the last kPending staged rows have been read.
template <int kPending>
DSV_DEVICE void WaitForStaging() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

struct Tuning {
  int parts, pass_at, prefetch;
};

// One group, against a range of its list.
struct Piece {
  int batch, head, group;
  int begin, end, biased;  // Entries.
};

// Lists are cut into `parts`, and all of a head's groups take one part before any takes the next.
// Lists ascend, so the sums being added to at one time fit in L2.
DSV_DEVICE Piece Place(const AttentionProblem& problem, int parts, int index) {
  const int group = index % problem.groups;
  index /= problem.groups * parts;
  return {index % problem.batch, problem.heads_longest_first[index / problem.batch], group};
}

DSV_DEVICE Piece Describe(const AttentionProblem& problem, int parts, int index) {
  Piece piece = Place(problem, parts, index);
  const ListExtent extent =
      problem.lists.extents[GroupIndex(problem, piece.batch, piece.head, piece.group)];
  const int part = index / problem.groups % parts;
  const int units = Uniform(extent.length) / kListUnit;
  piece.begin = units * part / parts * kListUnit;
  piece.end = units * (part + 1) / parts * kListUnit;
  piece.biased = Uniform(extent.biased);
  return piece;
}

template <int kGroup>
DSV_DEVICE void PrefetchGroup(const AttentionProblem& problem, const GradientBuffers& gradients,
                              const Piece& piece) {
  for (int row = piece.group * kGroup + threadIdx.x;
       row < min((piece.group + 1) * kGroup, problem.queries); row += kWarpgroup) {
    PrefetchRow(RowOf(problem.query, piece.batch, piece.head, row));
    PrefetchRow(RowOf(gradients.output, piece.batch, piece.head, row));
  }
}

template <int kGroup>
DSV_DEVICE void LoadGroup(const AttentionProblem& problem, const GradientBuffers& gradients,
                          const Piece& piece, Shared<kGroup>& shared) {
  shared.queries.Load(problem.query, piece.batch, piece.head, piece.group * kGroup,
                      problem.queries);
  shared.upstream.Load(gradients.output, piece.batch, piece.head, piece.group * kGroup,
                       problem.queries);
  if (const int query = 4 * threadIdx.x; query < kGroup) {
    const int64_t from = GroupIndex(problem, piece.batch, piece.head, piece.group) * kGroup + query;
    Copy16(SharedAddress(shared.logit_offset + query), gradients.logit_offset + from);
    Copy16(SharedAddress(shared.delta + query), gradients.delta + from);
  }
}

template <int kGroup>
DSV_DEVICE void MultiplyTile(Shared<kGroup>& shared, int warpgroup, float to_base2,
                             const Turns& turns, int pass_at, float (&key_sums)[kDim / 2],
                             float (&value_sums)[kDim / 2]) {
  const auto keys = shared.TileOf(warpgroup).keys.From(0);
  const auto values = shared.TileOf(warpgroup).values.From(0);
  float logits[kChunkQueries / 2], gradient[kChunkQueries / 2];
  uint32_t packed_probabilities[kChunkQueries / 4], packed_gradient[kChunkQueries / 4];
#pragma unroll
  for (int row = 0; row < kGroup; row += kChunkQueries) {
    const auto queries = shared.queries.From(row);
    const auto upstream = shared.upstream.From(row);
    StartDotProducts(logits, keys, queries);
    // Frees the last chunk's probabilities before their registers are needed again.
    if (row > 0) WaitForProducts<2>();
    StartDotProducts(gradient, values, upstream);
    if (row == pass_at) turns.Pass();

    WaitForProducts<1>(logits);
    ToTransposedProbabilities(logits, to_base2, shared.logit_offset + row);
    Pack(logits, packed_probabilities);
    StartWeightedSum(value_sums, packed_probabilities, upstream, row > 0);

    WaitForProducts<1>(gradient);
    ToTransposedLogitGradient(gradient, logits, shared.delta + row);
    Pack(gradient, packed_gradient);
    StartWeightedSum(key_sums, packed_gradient, queries, row > 0);
  }
  WaitForProducts<0>(key_sums, value_sums);
}

DSV_DEVICE void SyncWarpgroup(int warpgroup) {
  cutlass::arch::NamedBarrier::sync(kWarpgroup, uint32_t(2 + warpgroup));
}

template <int kGroup, int kFlush>
__global__ void __launch_bounds__(2 * kWarpgroup, 1)
    KeyValueGradientKernel(const __grid_constant__ AttentionProblem problem,
                           const __grid_constant__ GradientBuffers gradients, Tuning tuning) {
  auto& shared = SharedMemory<Shared<kGroup>>();
  const int warpgroup = Uniform(threadIdx.x / kWarpgroup);
  const Turns turns(warpgroup), spare_turns(warpgroup, 4);
  const float to_base2 = problem.scale * kLog2E;
  const int pieces = problem.batch * problem.heads * tuning.parts * problem.groups;

  for (int index = blockIdx.x, round = 0; index < pieces; round ^= 1) {
    if (threadIdx.x == 0)
      shared.next_piece[round] = gridDim.x + atomicAdd(problem.work_counters + 1, 1);
    const Piece piece = Describe(problem, tuning.parts, index);
    const int* list = ListOf(problem, piece.batch, piece.head, piece.group);
    const int first = piece.begin + warpgroup * kTileKeys;
    int entries[KeyTile::kRowsPerThread];
    const auto gather = [&](int entry) {
      KeysAndValues& tile = shared.TileOf(warpgroup);
      tile.keys.Gather({problem.key, problem.tail_key, problem.keys, piece.batch, piece.head},
                       entries, entry < piece.biased);
      tile.values.Gather({problem.value, problem.tail_value, problem.keys, piece.batch, piece.head},
                         entries, entry < piece.biased);
    };
    if (first < piece.end) LoadEntries(list + first, entries), gather(first);

    turns.Wait();
    index = Uniform(shared.next_piece[round]);
    if (first >= piece.end) {
      turns.Pass();
      continue;
    }
    if (warpgroup == 0) LoadGroup(problem, gradients, piece, shared);

    for (int entry = first; entry < piece.end; entry += 2 * kTileKeys) {
      const bool last = entry + 2 * kTileKeys >= piece.end;
      if (!last) LoadEntries(list + entry + 2 * kTileKeys, entries);
      KeyPair pair(list, BiasOf(problem, piece.batch, piece.head, piece.group), piece.biased,
                   entry + ProductRow());

      WaitForCopies();
      cutlass::arch::fence_view_async_shared();
      // Either barrier shows each thread's copies to the whole warpgroup.
      if (entry == first)
        SyncWarpgroup(warpgroup);
      else
        turns.Wait();

      // Warpgroup 0's next turn replaces the queries, so the piece's last tile keeps its turn.
      const bool keeps_turn = last && warpgroup == 1;
      float key_sums[kDim / 2], value_sums[kDim / 2];
      MultiplyTile(shared, warpgroup, to_base2, turns, keeps_turn ? -1 : tuning.pass_at, key_sums,
                   value_sums);
      if (keeps_turn) turns.Pass();
      SyncWarpgroup(warpgroup);
      float* sums = SumsOf(problem, gradients, piece.batch, piece.head);
      if (last && warpgroup == 0 && index < pieces && tuning.prefetch)
        PrefetchGroup<kGroup>(problem, gradients, Place(problem, tuning.parts, index));
      if (kFlush >= 3) {
        const auto add = [&](int half, uint32_t staging) {
          StartAdding(staging, sums + int64_t{pair.entry[half]} * 2 * kDim,
                      Exp2(pair.weight[half] * to_base2), entry < piece.biased, half, key_sums,
                      value_sums);
        };
        if (kFlush == 3) {
          add(0, shared.OwnStaging(warpgroup));
          spare_turns.Wait();
          add(1, SharedAddress(shared.spare_staging));
          WaitForStaging<1>();
          SyncWarpgroup(warpgroup);
          if (!last) gather(entry + 2 * kTileKeys);
        } else {
          if (!last) gather(entry + 2 * kTileKeys);
          spare_turns.Wait();
          add(0, SharedAddress(shared.spare_staging));
          WaitForStaging<0>();
          __syncwarp();
          add(1, SharedAddress(shared.spare_staging));
        }
        WaitForStaging<0>();
        spare_turns.Pass();
      } else {
        if (!last) gather(entry + 2 * kTileKeys);
        if (kFlush == 0) {
          if (problem.scale < 0) pair.Add<kDim>(sums, problem.scale, key_sums, value_sums);
        } else {
          for (float& weight : pair.weight) weight = Exp2(weight * to_base2);
          pair.AddWide(sums, 2 * kDim, 0, key_sums);
          pair.AddWide(sums, 2 * kDim, kDim, value_sums);
        }
      }
    }
  }
  turns.End();
  spare_turns.End();
}

template <int kGroup>
cudaError_t LaunchFor(const AttentionProblem& problem, const GradientBuffers& gradients,
                      cudaStream_t stream) {
  const int parts = CeilDiv(problem.keys, Tune("PART_KEYS", 32768));
  const int pieces = problem.batch * problem.heads * parts * problem.groups;
  const int flush = Tune("FLUSH", 3);
  return Launch(flush == 0   ? KeyValueGradientKernel<kGroup, 0>
                : flush == 2 ? KeyValueGradientKernel<kGroup, 2>
                : flush == 3 ? KeyValueGradientKernel<kGroup, 3>
                             : KeyValueGradientKernel<kGroup, 4>,
                std::min(pieces, problem.multiprocessors), 2 * kWarpgroup, sizeof(Shared<kGroup>),
                stream, problem, gradients,
                Tuning{parts, std::min(Tune("PASS_AT", 128), kGroup - 64), Tune("PREFETCH", 1)});
}

}  // namespace

cudaError_t KeyValueGradient(const AttentionProblem& problem, const GradientBuffers& gradients,
                             cudaStream_t stream) {
  return problem.group_size == 256 ? LaunchFor<256>(problem, gradients, stream)
                                   : LaunchFor<128>(problem, gradients, stream);
}

}  // namespace dsv::kernels::cuda::hopper
