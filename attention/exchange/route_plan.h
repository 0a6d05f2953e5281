// One rank's part in moving rows between the ranks that hold tokens and those that compute with
// them.
//
// A row belongs to one clip, token and head. At home, rows are [batch, local tokens, heads, width].
// A task's lie token by token, as [its tokens, batch, its heads, width].
//
// In one node, or between nodes of one rank, rows go straight from home to task. Otherwise they
// take two hops. All that a node's tasks want of a head, in any round, goes across once, to relays
// that hold it in a store; each round, the relays then give the tasks theirs. Results go the other
// way.
//
// A plan lists runs of rows, never single ones, so it is small and quick to make.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/node_map.h"
#include "attention/sparsity/token_range.h"

namespace dsv::attention {

using sparsity::TokenRange;

// The rows that one rank's task wants. No heads: none.
struct RowRequest {
  std::vector<int64_t> heads;
  std::vector<TokenRange> tokens;  // Ascending, and not overlapping.
};

struct RouteShape {
  int64_t batch = 0;
  int64_t heads = 0;
  // By rank. A token in several shards arrives as their sum.
  std::vector<TokenRange> shards;
  std::vector<std::vector<RowRequest>> requests;  // By round, then by rank.
  bool filterable = false;                        // Whether tasks may later ask for fewer rows.
};

// The rows that this rank sends or receives in all hops have places in one long list. A side is
// its part in one end of one hop: a stretch of that list, cut into one piece for each peer.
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
    bool crosses_ranks = false;  // For any rank.
  };

  struct Round {
    // Of the heads that a node first needs in this round, and of those that it last needs in it.
    Hop across_first;
    Hop across_last;
    Hop to_tasks;
    std::array<int64_t, 3> task_shape{};  // Tokens, batch, heads.
  };

  std::vector<Round> rounds;
  std::vector<Run> runs;
  // Side s has the places from bounds[s * ranks + peer] up to the next bound for each peer.
  std::vector<int64_t> bounds = {0};
  int64_t listed_places = 0;  // Those that the runs cover.

  bool relayed = false;
  int64_t store_rows = 0;
  bool store_is_shared = false;  // Some of its rows go to several tasks.
  bool shards_overlap = false;
  // Rows arrive in the tasks' own order, so their sides, which come last, are not listed.
  bool arrives_in_order = false;
};

RoutePlan PlanRoute(const RouteShape& shape, const layout::NodeMap& nodes, int rank);

}  // namespace dsv::attention
