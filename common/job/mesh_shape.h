// How a job's ranks are divided into parallel groups. Each group is a range of consecutive ranks.

#pragma once

#include <algorithm>
#include <numeric>

#include "dsv/v1/parallel_spec.pb.h"

namespace dsv {

// The values of the job's `parallel` keys. Absent keys mean no data or tensor parallelism, and
// weights sharded over all ranks.
struct MeshShape {
  explicit MeshShape(const v1::ParallelSpec& spec)
      : ranks(spec.ranks()),
        data_parallel(std::max(1, spec.data_parallel())),
        tensor_parallel(std::max(1, spec.tensor_parallel())),
        weight_shards(spec.has_weight_shards() ? spec.weight_shards() : ranks),
        rank_multiple(std::lcm<int64_t>(int64_t{data_parallel} * tensor_parallel,
                                        std::max(1, spec.weight_shards()))) {}

  // The number of ranks that work on the same clip, including tensor-parallel ranks.
  int context_ranks() const { return ranks / data_parallel; }
  // The number of copies of the weights and the optimiser's state.
  int replicas() const { return ranks / weight_shards; }

  int ranks;
  int data_parallel;
  int tensor_parallel;
  int weight_shards;
  // The job's number of ranks must be a multiple of this for its keys to be valid.
  int64_t rank_multiple;
};

}  // namespace dsv
