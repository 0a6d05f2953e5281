#include "planner/live/request_check.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "common/system/status_macros.h"
#include "planner/live/layout_protos.h"

namespace dsv::planner {
namespace {

// These limits keep the planner's arithmetic on token counts and times from overflowing.
constexpr double kMaxTokens = 1e9;
constexpr double kMaxCost = 1e3;
constexpr double kMinCost = 1e-30;
// These limits bound the size of a layout, which has an entry for every head of every block.
constexpr int kMaxBlocks = 1024;
constexpr int kMaxHeads = 1024;
// A segment is a range of tokens that all see the same keys, such as a chunk of causal video. Each
// segment slows the search for a layout, so we limit their number. The limit allows hours of video.
constexpr int kMaxSegments = 65536;

absl::Status CheckRange(absl::string_view name, double value, double min, double max) {
  if (value >= min && value <= max) return absl::OkStatus();
  return Invalid(name, " is ", value, "; allowed: ", min,
                 min == max ? "" : absl::StrCat(" to ", max));
}

absl::Status CheckCalibration(const v1::Calibration& costs, bool sparse) {
  DSV_RETURN_IF_ERROR(
      CheckRange("dense_seconds_per_pair", costs.dense_seconds_per_pair(), kMinCost, kMaxCost));
  DSV_RETURN_IF_ERROR(
      CheckRange("sparse_seconds_per_pair", costs.sparse_seconds_per_pair(), 0, kMaxCost));
  DSV_RETURN_IF_ERROR(
      CheckRange("selection_seconds_per_pair", costs.selection_seconds_per_pair(), 0, kMaxCost));
  DSV_RETURN_IF_ERROR(
      CheckRange("sparse_seconds_per_query", costs.sparse_seconds_per_query(), 0, kMaxCost));
  DSV_RETURN_IF_ERROR(
      CheckRange("sparse_seconds_per_key", costs.sparse_seconds_per_key(), 0, kMaxCost));
  const double sum = costs.sparse_seconds_per_pair() + costs.selection_seconds_per_pair() +
                     costs.sparse_seconds_per_query();
  return sparse ? CheckRange("the sum of the sparse costs", sum, kMinCost, 3 * kMaxCost)
                : absl::OkStatus();
}

absl::Status CheckHead(const v1::HeadSparsity& head) {
  for (const double density : head.band_densities()) {
    DSV_RETURN_IF_ERROR(CheckRange("a band's density", density, 1 / kMaxTokens, 1));
  }
  if (head.dense()) return absl::OkStatus();
  DSV_RETURN_IF_ERROR(CheckRange("density", head.density(), 1 / kMaxTokens, 1));
  for (const double share : head.key_unions()) {
    DSV_RETURN_IF_ERROR(CheckRange("a key union", share, 0, 1 + 1e-6));
  }
  return absl::OkStatus();
}

absl::Status CheckSegments(
    const google::protobuf::RepeatedPtrField<v1::AttentionSegment>& segments) {
  DSV_RETURN_IF_ERROR(CheckRange("the count of segments", segments.size(), 0, kMaxSegments));
  double tokens = 0;
  for (const v1::AttentionSegment& segment : segments) {
    DSV_RETURN_IF_ERROR(CheckRange("a segment's tokens", segment.tokens(), 1, kMaxTokens));
    tokens += segment.tokens();
  }
  DSV_RETURN_IF_ERROR(CheckRange("the sum of the segments' tokens", tokens, 0, kMaxTokens));
  for (const v1::AttentionSegment& segment : segments) {
    DSV_RETURN_IF_ERROR(CheckRange("a segment's count of visible ranges", segment.visible_size(), 1,
                                   kernels::kMaxVisibleSpans));
    int64_t covered = 0;
    for (const v1::KeyRange& keys : segment.visible()) {
      DSV_RETURN_IF_ERROR(CheckRange("a visible range's begin", keys.begin(), covered, tokens - 1));
      DSV_RETURN_IF_ERROR(
          CheckRange("a visible range's end", keys.end(), keys.begin() + 1, tokens));
      covered = keys.end();
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSnapshot(const v1::SparsitySnapshot& snapshot, const v1::AttentionShape& shape) {
  DSV_RETURN_IF_ERROR(CheckRange("the snapshot's group_size", snapshot.group_size(), 1, 65536));
  DSV_RETURN_IF_ERROR(CheckRange("the snapshot's tokens", snapshot.tokens(), 0, kMaxTokens));
  DSV_RETURN_IF_ERROR(
      CheckRange("the snapshot's global_tokens", snapshot.global_tokens(), 0, kMaxTokens));
  DSV_RETURN_IF_ERROR(CheckRange("the snapshot's count of blocks", snapshot.blocks_size(),
                                 shape.blocks(), shape.blocks()));
  DSV_RETURN_IF_ERROR(CheckSegments(snapshot.segments()));
  if (const auto& shares = snapshot.band_shares(); !shares.empty()) {
    DSV_RETURN_IF_ERROR(CheckRange("the least band's share", std::ranges::min(shares), 0, 1));
    DSV_RETURN_IF_ERROR(CheckRange("the sum of the bands' shares",
                                   std::accumulate(shares.begin(), shares.end(), 0.0), 0.99, 1.01));
  }
  for (int b = 0; b < snapshot.blocks_size(); ++b) {
    const v1::BlockSparsity& block = snapshot.blocks(b);
    DSV_RETURN_IF_ERROR(CheckRange(absl::StrCat("the count of heads in block ", b),
                                   block.heads_size(), shape.heads(), shape.heads()));
    for (int h = 0; h < block.heads_size(); ++h) {
      if (const absl::Status status = CheckHead(block.heads(h)); !status.ok()) {
        return Invalid("block ", b, ", head ", h, ": ", status.message());
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckShape(const v1::AttentionShape& shape, int job_ranks) {
  DSV_RETURN_IF_ERROR(CheckRange("attention.blocks", shape.blocks(), 1, kMaxBlocks));
  DSV_RETURN_IF_ERROR(CheckRange("attention.heads", shape.heads(), 1, kMaxHeads));
  DSV_RETURN_IF_ERROR(CheckRange("attention.head_dim", shape.head_dim(), 1, 65536));
  DSV_RETURN_IF_ERROR(CheckRange("attention.element_bytes", shape.element_bytes(), 1, 8));
  DSV_RETURN_IF_ERROR(CheckRange("attention.max_tokens", shape.max_tokens(), 1, kMaxTokens));
  DSV_RETURN_IF_ERROR(CheckRange("attention.global_tokens", shape.global_tokens(), 0, kMaxTokens));
  DSV_RETURN_IF_ERROR(CheckRange("attention.clips", shape.clips(), 1, 65536));
  DSV_RETURN_IF_ERROR(CheckRange("attention.passes", shape.passes(), 1, 65536));
  DSV_RETURN_IF_ERROR(CheckRange("attention.group_size", shape.group_size(), 1, 65536));
  DSV_RETURN_IF_ERROR(
      CheckRange("attention.selection_channels", shape.selection_channels(), 0, 65536));
  DSV_RETURN_IF_ERROR(CheckRange("attention.spare_bytes", shape.spare_bytes(), 0, 1e18));
  if (shape.key_heads() < 0 || (shape.key_heads() > 0 && shape.heads() % shape.key_heads() != 0)) {
    return Invalid("attention.key_heads is ", shape.key_heads(),
                   "; allowed: 0, or a divisor of the ", shape.heads(), " heads");
  }
  if (shape.ranks() >= 1 && job_ranks >= shape.ranks() && job_ranks % shape.ranks() == 0) {
    return absl::OkStatus();
  }
  return Invalid("attention.ranks is ", shape.ranks(), "; allowed: a divisor of the job's ",
                 job_ranks);
}

absl::Status CheckRequest(const PlanRequest& request) {
  const v1::AttentionShape& shape = request.training.attention();
  DSV_RETURN_IF_ERROR(CheckShape(shape, static_cast<int>(request.hosts.size())));
  const layout::Links& links = request.links;
  DSV_RETURN_IF_ERROR(
      CheckRange("the speed inside a node", links.intra_node_bytes_per_second, 1, 1e18));
  DSV_RETURN_IF_ERROR(
      CheckRange("the speed between nodes", links.inter_node_bytes_per_second, 1, 1e18));
  DSV_RETURN_IF_ERROR(CheckRange("the links' latency", links.latency_seconds, 0, kMaxCost));

  const LayoutShape covered = {shape.blocks(), shape.heads(), shape.ranks()};
  DSV_RETURN_IF_ERROR(ValidateLayout(request.current, covered));
  if (request.previous) DSV_RETURN_IF_ERROR(ValidateLayout(*request.previous, covered));
  for (const double slowdown : request.current.effect().rank_slowdowns()) {
    DSV_RETURN_IF_ERROR(CheckRange("a rank's slowdown", slowdown, 1, 1e3));
  }

  bool sparse = false;
  if (request.snapshot) {
    DSV_RETURN_IF_ERROR(CheckSnapshot(*request.snapshot, shape));
    sparse = request.snapshot->stage() == v1::STAGE_SPARSE;
  }
  return CheckCalibration(request.training.calibration(), sparse);
}

}  // namespace dsv::planner
