#include <ATen/ATen.h>

#include <algorithm>
#include <bit>

#include "kernels/twins/twins.h"

namespace dsv::kernels::twins {
namespace {

// Every value below is a whole number that its type holds exactly, unless it says otherwise.

struct Rounded {
  at::Tensor values;  // Up to kLargestFeature either way.
  at::Tensor unit;    // What 1 stands for.
};

// The largest of `values` over `dims` becomes kLargestFeature.
Rounded Round(const at::Tensor& values, at::IntArrayRef dims) {
  const at::Tensor range = values.abs().amax(dims, true);
  const at::Tensor scale = at::full_like(range, kLargestFeature).div_(range.clamp_min(kLeastRange));
  return {(values * scale).round_(), range / kLargestFeature};
}

// Some parts' features, [parts, places, rank], and how many places of each hold a row.
struct Parts {
  at::Tensor features;
  at::Tensor counts;   // fp64 [parts, 1, 1]
  at::Tensor present;  // [parts, places, 1]
  at::Tensor totals;   // fp64 [parts, 1, rank]

  // `order` is [cells, places]; the places from `rows` on are empty.
  Parts(const at::Tensor& cells, const at::Tensor& order, int64_t rows, int64_t size)
      : features(
            cells.gather(1, order.unsqueeze(2).expand_as(cells)).view({-1, size, kFeatureRank})) {
    present = (at::arange(order.size(1), order.options()) < rows)
                  .repeat({order.size(0)})
                  .view({-1, size, 1});
    counts = present.sum(1, true, at::kDouble);
    totals = features.sum(1, true).to(at::kDouble);
  }

  // From the mean of the other rows towards that of the members.
  at::Tensor Direction(const at::Tensor& member_sums, const at::Tensor& member_counts) const {
    return Round((member_sums * counts - totals * member_counts).to(at::kFloat), {2}).values;
  }

  // Each row's position along the line between the part's two clusters.
  at::Tensor Positions() const {
    at::Tensor direction = Direction(features.narrow(1, 0, 1), at::ones_like(counts));
    for (int round = 0; round < kClusterRounds; ++round) {
      const at::Tensor members =
          (features.bmm(direction.mT()) * counts > (totals * direction).sum(2, true)) & present;
      direction = Direction(members.to(at::kFloat).mT().bmm(features), members.sum(1, true));
    }
    return features.bmm(direction.mT());
  }
};

struct Ordered {
  at::Tensor order;
  at::Tensor places;
  at::Tensor distances;
};

// `features` is [cells, rows, rank]. Results are [cells, rows], and count from each cell's start.
Ordered OrderCells(const at::Tensor& features, int64_t leaf) {
  const int64_t rows = features.size(1);
  const int64_t places = std::max<int64_t>(leaf, std::bit_ceil<uint64_t>(rows));
  const at::Tensor finite = features.to(at::kFloat).nan_to_num(0, 0, 0);
  const Rounded rounded = Round(finite - (finite.amax(1, true) + finite.amin(1, true)) / 2, {1, 2});
  const at::Tensor cells = at::constant_pad_nd(rounded.values, {0, 0, 0, places - rows});

  at::Tensor order =
      at::arange(places, features.options().dtype(at::kLong)).repeat({cells.size(0), 1});
  for (int64_t size = places; size > leaf; size /= 2) {
    const Parts parts(cells, order, rows, size);
    // Ties go to the lower row, and empty places stay last.
    const at::Tensor positions =
        parts.Positions().to(at::kLong).masked_fill_(~parts.present, INT32_MAX);
    const at::Tensor sorted =
        std::get<0>((positions.squeeze(2) * kCell + order.view({-1, size})).sort(1));
    order = sorted.remainder(kCell).view_as(order);
  }

  const Parts leaves(cells, order, rows, leaf);
  // Not exact. The 1 stands for what rounding hid.
  const at::Tensor squares =
      (leaves.features - (leaves.totals / leaves.counts).to(at::kFloat)).square().sum(2) + 1;
  const at::Tensor inverse = order.argsort(int64_t{1}).narrow(1, 0, rows);
  return {order.narrow(1, 0, rows), inverse,
          squares.sqrt().view_as(order).gather(1, inverse) * rounded.unit.squeeze(2)};
}

Ordered Order(const at::Tensor& features, int64_t leaf) {
  std::vector<at::Tensor> orders;
  std::vector<at::Tensor> places;
  std::vector<at::Tensor> distances;
  for (int64_t first = 0; first < features.size(2); first += kCell) {
    const Ordered cell = OrderCells(features.slice(2, first, first + kCell).flatten(0, 1), leaf);
    orders.push_back((cell.order + first).to(at::kInt));
    places.push_back((cell.places + first).to(at::kInt));
    distances.push_back(cell.distances);
  }
  const at::IntArrayRef shape = features.sizes().slice(0, 3);
  return {at::cat(orders, 1).view(shape), at::cat(places, 1).view(shape),
          at::cat(distances, 1).view(shape)};
}

}  // namespace

ContentGroups GroupByContent(const at::Tensor& query_features, const at::Tensor& key_features) {
  const Ordered queries = Order(query_features, kQueryRun);
  const Ordered keys = Order(key_features, kKeyRun);
  return {queries.order, queries.places, keys.order, keys.places, keys.distances};
}

}  // namespace dsv::kernels::twins
