#include "planner/live/layout_protos.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"

namespace dsv::planner {
namespace {

layout::BlockLayout FromProto(const v1::BlockLayout& block) {
  layout::BlockLayout items;
  items.reserve(block.items_size());
  for (const v1::WorkItem& item : block.items()) {
    items.push_back({.head = item.head(),
                     .rank = item.rank(),
                     .begin = item.query_begin(),
                     .end = item.query_end(),
                     .selective = item.key_transfer() == v1::KEY_TRANSFER_SELECTED});
  }
  return items;
}

std::optional<std::string> ValidationError(const v1::BlockLayout& block, const LayoutShape& shape) {
  for (int i = 0; i < block.items_size(); ++i) {
    const v1::KeyTransfer transfer = block.items(i).key_transfer();
    if (transfer == v1::KEY_TRANSFER_ALL || transfer == v1::KEY_TRANSFER_SELECTED) continue;
    return absl::StrCat("item ", i, ": key_transfer is ", static_cast<int>(transfer),
                        "; allowed: KEY_TRANSFER_ALL, KEY_TRANSFER_SELECTED");
  }
  return layout::ValidationError(FromProto(block), shape.heads, shape.ranks);
}

}  // namespace

v1::Layout InitialLayout(v1::LayoutPolicy policy, const LayoutShape& shape) {
  const bool gathers = policy == v1::LAYOUT_POLICY_ALL_GATHER;
  v1::BlockLayout block = ToProto(
      (gathers ? layout::AllGatherLayout : layout::UlyssesLayout)(shape.heads, shape.ranks));
  block.set_reason(gathers ? "all-gather: queries stay, and every rank receives all keys and values"
                           : "Ulysses: whole heads, dealt out evenly");
  v1::Layout message;
  message.set_ranks(shape.ranks);
  for (int i = 0; i < shape.blocks; ++i) *message.add_blocks() = block;
  return message;
}

absl::Status ValidateLayout(const v1::Layout& message, const LayoutShape& shape) {
  const auto invalid = [&](const auto&... parts) {
    return absl::InvalidArgumentError(absl::StrCat("layout ", message.version(), parts...));
  };
  if (message.ranks() != shape.ranks) {
    return invalid(" is for ", message.ranks(), " ranks, but the group has ", shape.ranks);
  }
  if (message.blocks_size() != shape.blocks) {
    return invalid(" has ", message.blocks_size(), " blocks, but the model has ", shape.blocks);
  }
  for (int i = 0; i < shape.blocks; ++i) {
    if (const auto error = ValidationError(message.blocks(i), shape)) {
      return invalid(", block ", i, ": ", *error);
    }
  }
  return absl::OkStatus();
}

layout::Layout FromProto(const v1::Layout& message) {
  layout::Layout blocks;
  for (const v1::BlockLayout& block : message.blocks()) blocks.push_back(FromProto(block));
  return blocks;
}

layout::HeadLoads FromProto(const v1::SparsitySnapshot& snapshot) {
  layout::HeadLoads loads = {
      .sparse = snapshot.stage() == v1::STAGE_SPARSE,
      .band_shares = {snapshot.band_shares().begin(), snapshot.band_shares().end()}};
  for (const v1::BlockSparsity& block : snapshot.blocks()) {
    layout::BlockLoad& load = loads.blocks.emplace_back();
    for (const v1::HeadSparsity& head : block.heads()) {
      load.push_back(
          {.density = head.density(),
           .dense = head.dense(),
           .key_unions = {head.key_unions().begin(), head.key_unions().end()},
           .band_densities = {head.band_densities().begin(), head.band_densities().end()}});
    }
  }
  return loads;
}

mask::Mask FromProto(const google::protobuf::RepeatedPtrField<v1::AttentionSegment>& segments) {
  std::vector<mask::Segment> result;
  for (const v1::AttentionSegment& segment : segments) {
    const int64_t begin = result.empty() ? 0 : result.back().tokens.end;
    result.push_back({{.frames = segment.tokens()}, {begin, begin + segment.tokens()}});
    for (const v1::KeyRange& keys : segment.visible()) {
      result.back().visible.push_back({keys.begin(), keys.end()});
    }
  }
  return result.empty() ? mask::Mask() : mask::Mask(std::move(result));
}

layout::AttentionShape FromProto(const v1::AttentionShape& shape) {
  layout::AttentionShape result = {.blocks = shape.blocks(),
                                   .heads = shape.heads(),
                                   .head_dim = shape.head_dim(),
                                   .element_bytes = shape.element_bytes(),
                                   .tokens = shape.max_tokens(),
                                   .global_tokens = shape.global_tokens(),
                                   .clips = shape.clips(),
                                   .group_size = shape.group_size(),
                                   .groups_by_content = shape.groups_by_content(),
                                   .selection_channels = shape.selection_channels(),
                                   .may_fetch_selectively = shape.may_fetch_selectively(),
                                   .kept_row_bytes = static_cast<double>(shape.kept_row_bytes())};
  if (shape.has_spare_bytes()) result.spare_bytes = static_cast<double>(shape.spare_bytes());
  if (shape.key_heads() > 0) result.heads_per_key = shape.heads() / shape.key_heads();
  return result;
}

v1::AttentionShape ToProto(const layout::AttentionShape& shape, int ranks, int passes) {
  v1::AttentionShape message;
  message.set_blocks(shape.blocks);
  message.set_heads(shape.heads);
  message.set_head_dim(shape.head_dim);
  message.set_element_bytes(shape.element_bytes);
  message.set_max_tokens(shape.max_tokens);
  message.set_global_tokens(shape.global_tokens);
  message.set_clips(shape.clips);
  message.set_group_size(shape.group_size);
  message.set_groups_by_content(shape.groups_by_content);
  message.set_selection_channels(shape.selection_channels);
  message.set_may_fetch_selectively(shape.may_fetch_selectively);
  message.set_kept_row_bytes(static_cast<int64_t>(shape.kept_row_bytes));
  if (std::isfinite(shape.spare_bytes))
    message.set_spare_bytes(static_cast<int64_t>(shape.spare_bytes));
  message.set_ranks(ranks);
  message.set_passes(passes);
  return message;
}

layout::Costs FromProto(const v1::Calibration& calibration) {
  return {.dense_seconds_per_pair = calibration.dense_seconds_per_pair(),
          .sparse_seconds_per_pair = calibration.sparse_seconds_per_pair(),
          .selection_seconds_per_pair = calibration.selection_seconds_per_pair(),
          .sparse_seconds_per_query = calibration.sparse_seconds_per_query(),
          .sparse_seconds_per_key = calibration.sparse_seconds_per_key()};
}

layout::Links FromProto(const v1::LinkSpeeds& links) {
  return {links.intra_node_bytes_per_second(), links.inter_node_bytes_per_second(),
          links.latency_seconds()};
}

v1::LinkSpeeds ToProto(const layout::Links& links) {
  v1::LinkSpeeds message;
  message.set_intra_node_bytes_per_second(links.intra_node_bytes_per_second);
  message.set_inter_node_bytes_per_second(links.inter_node_bytes_per_second);
  message.set_latency_seconds(links.latency_seconds);
  return message;
}

v1::BlockLayout ToProto(const layout::BlockLayout& items) {
  v1::BlockLayout block;
  for (const layout::WorkItem& item : items) {
    v1::WorkItem& added = *block.add_items();
    added.set_head(item.head);
    added.set_query_begin(item.begin);
    added.set_query_end(item.end);
    added.set_rank(item.rank);
    added.set_key_transfer(item.selective ? v1::KEY_TRANSFER_SELECTED : v1::KEY_TRANSFER_ALL);
  }
  return block;
}

v1::Calibration ToProto(const layout::Costs& costs) {
  v1::Calibration calibration;
  calibration.set_dense_seconds_per_pair(costs.dense_seconds_per_pair);
  calibration.set_sparse_seconds_per_pair(costs.sparse_seconds_per_pair);
  calibration.set_selection_seconds_per_pair(costs.selection_seconds_per_pair);
  calibration.set_sparse_seconds_per_query(costs.sparse_seconds_per_query);
  calibration.set_sparse_seconds_per_key(costs.sparse_seconds_per_key);
  return calibration;
}

v1::LayoutCost StepCost(const std::vector<layout::BlockCost>& blocks, double passes) {
  const layout::ModelCost pass(blocks);
  v1::LayoutCost cost;
  for (const double seconds : pass.rank_seconds) cost.add_rank_seconds(passes * seconds);
  cost.set_imbalance(pass.imbalance);
  cost.set_attention_seconds(passes * pass.seconds);
  return cost;
}

}  // namespace dsv::planner
