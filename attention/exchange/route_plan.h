// Plans what one rank sends and receives, when tokens move from the ranks that own them to the
// ranks that compute attention with them.
//
// A row is the vector of one clip, token and head. On its owning rank, rows are laid out as [batch,
// local tokens, heads, width]. Attention runs in rounds, each an exchange of inputs followed by at
// most one kernel call on each rank. A task is what one rank computes in one round, and a task's
// rows are laid out as [requested tokens, batch, task's heads, width].
//
// With one node, or one rank on each node, rows go straight from the owning rank to the task, in
// one hop (transfer). Otherwise they take two hops. First, every row that a node needs in any round
// is sent to that node once, to a relay rank, which keeps the row in a buffer called the store.
// Then, in each round, the relay ranks forward rows to the tasks. Results take the reverse path.
//
// To stay small and quick to make, a plan lists runs of evenly spaced rows instead of single rows.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "attention/layout/layout.h"
#include "attention/layout/node_map.h"

namespace dsv::attention {

using mask::TokenRange;

// The rows that one rank's task needs. `heads` is empty if the rank has no task in the round.
struct RowRequest {
  std::vector<int64_t> heads;
  std::vector<TokenRange> tokens;  // Ascending, and not overlapping.
};

struct RouteShape {
  int64_t batch = 0;
  int64_t heads = 0;
  // The tokens that each rank owns. If several ranks own a token, a task receives the sum of those
  // ranks' rows for the token.
  std::vector<TokenRange> shards;
  std::vector<std::vector<RowRequest>> requests;  // Indexed by round and then by rank.
  // Whether a task may later ask for only some of the rows in its RowRequest (Route::Filtered).
  bool filterable = false;
};

// The plan has one long list of all rows that this rank sends or receives, in all hops. A "place"
// is an index into that list. Every hop has two "sides": the end nearer the owning ranks, and the
// end nearer the tasks. Each side is a contiguous part of the list, ordered by the peer rank that
// the rows go to or come from.
struct RoutePlan {
  // For each i < `length`, place `place + i * place_stride` holds row index `row + i * row_stride`.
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
    // Whether any row moves to another rank in this hop. If not, the hop needs no collective.
    bool crosses_ranks = false;
  };

  struct Round {
    // These are the hops between nodes. `across_first` carries the heads that a node first needs in
    // this round, and `across_last` the heads that the node needs for the last time in this round.
    // The forward pass fetches inputs with `across_first` and returns results with `across_last`.
    // The backward pass runs the rounds in reverse, so the two hops swap roles.
    Hop across_first;
    Hop across_last;
    Hop to_tasks;
    // The numbers of tokens, clips and heads in this rank's task.
    std::array<int64_t, 3> task_shape{};
  };

  std::vector<Round> rounds;
  std::vector<Run> runs;
  // With i = s * ranks + peer, side s has rank `peer`'s rows at places [bounds[i], bounds[i + 1]).
  std::vector<int64_t> bounds = {0};
  int64_t listed_places = 0;  // The number of places that `runs` cover.

  bool relayed = false;  // Whether rows take two hops.
  int64_t store_rows = 0;
  bool store_is_shared = false;  // Whether a relay rank forwards some rows to more than one task.
  bool shards_overlap = false;
  // Whether rows arrive in the order that the tasks need. If so, the receiving rank does not
  // reorder the rows, and `runs` leaves out the sides nearer the tasks, which end the list.
  bool arrives_in_order = false;
};

RoutePlan PlanRoute(const RouteShape& shape, const layout::NodeMap& nodes, int rank);

}  // namespace dsv::attention
