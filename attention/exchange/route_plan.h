// Plans one rank's part in moving rows between the ranks that own tokens and the ranks that compute
// with them.
//
// A row is the vector of one clip, token and head. On its owning rank, rows are laid out as [batch,
// local tokens, heads, width]. Attention runs in rounds, each an exchange of inputs followed by at
// most one kernel call on each rank. A task is what one rank computes in one round, and its rows
// are laid out as [the tokens that it requested, batch, its heads, width].
//
// If there is one node, or one rank on each node, rows go straight from the owning rank to the
// task. Otherwise they take two hops. First, all rows of a head that a node needs in any round
// cross to that node once, to relay ranks that keep them in a buffer called the store. Then, in
// each round, the relays pass the tasks their rows. Results travel the same way back.
//
// A plan lists evenly spaced runs of rows, never single ones, so it is small and quick to make.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/layout.h"
#include "attention/layout/node_map.h"

namespace dsv::attention {

using mask::TokenRange;

// The rows that one rank's task needs. An idle rank lists no heads.
struct RowRequest {
  std::vector<int64_t> heads;
  std::vector<TokenRange> tokens;  // Ascending, and not overlapping.
};

struct RouteShape {
  int64_t batch = 0;
  int64_t heads = 0;
  // The tokens that each rank owns. If shards overlap, a task receives the sum of the owners' rows.
  std::vector<TokenRange> shards;
  std::vector<std::vector<RowRequest>> requests;  // Indexed by round and then by rank.
  bool filterable = false;  // Whether tasks may later ask for only some of these rows.
};

// All rows that this rank sends or receives, in all hops, are numbered in one long list, and a
// "place" is an index into that list. Every hop has two "sides": the end nearer the owning ranks,
// and the end nearer the tasks. This rank's rows on one side are a stretch of the list, which is
// divided into one piece for each peer.
struct RoutePlan {
  // For i below `length`, place `place + i * place_stride` has row `row + i * row_stride`.
  struct Run {
    int64_t place;
    int64_t place_stride;
    int64_t row;
    int64_t row_stride;
    int64_t length;
  };

  struct Hop {
    int owner_side = 0;
    int task_side = 0;
    // Whether any rank sends to another. If not, no collective is needed.
    bool crosses_ranks = false;
  };

  struct Round {
    // These are the hops between nodes. The first carries the heads that a node needs for the first
    // time in this round, and the second those that it needs for the last time. The forward pass
    // fetches by the first and returns results by the second, and the backward pass the reverse.
    Hop across_first;
    Hop across_last;
    Hop to_tasks;
    // The numbers of tokens, clips and heads in this rank's task.
    std::array<int64_t, 3> task_shape{};
  };

  std::vector<Round> rounds;
  std::vector<Run> runs;
  // The piece of side s for a peer starts at place bounds[s * ranks + peer], and ends at the next
  // bound.
  std::vector<int64_t> bounds = {0};
  int64_t listed_places = 0;  // The number of places that `runs` cover.

  bool relayed = false;  // Whether rows take two hops.
  int64_t store_rows = 0;
  bool store_is_shared = false;  // Whether some rows in the store go to several tasks.
  bool shards_overlap = false;
  // Whether rows arrive already in the order that the tasks use. The tasks' sides, which come last
  // in the list, then need no runs.
  bool arrives_in_order = false;
};

RoutePlan PlanRoute(const RouteShape& shape, const layout::NodeMap& nodes, int rank);

}  // namespace dsv::attention
