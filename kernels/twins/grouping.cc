#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/twins/twins.h"

namespace dsv::kernels::twins {
namespace {

// This must match the CUDA kernel bit for bit. All sums are of integers in fp64, so their order
// does not matter. Every other step is one correctly rounded fp32 operation, as in the kernel.

struct Rounded {
  at::Tensor values;  // fp64
  at::Tensor unit;    // The quantization step.
};

// Scales fp32 `values` so that the largest over `dims` becomes `largest`, and rounds them.
Rounded Round(const at::Tensor& values, at::IntArrayRef dims, float largest) {
  const at::Tensor range = values.abs().amax(dims, true);
  const at::Tensor scale = at::full_like(range, largest).div_(range.clamp_min(kLeastRange));
  return {(values * scale).round_().to(at::kDouble), range / largest};
}

// The parts that recursive halving has produced so far. A place is a position in the sorted order.
struct Parts {
  at::Tensor features;  // [parts, places, rank]
  at::Tensor present;   // [parts, places, 1]: whether a place holds a row.
  at::Tensor counts;    // [parts, 1, 1]
  at::Tensor totals;    // [parts, 1, rank]

  // `order` is [cells, places]; the places from `rows` on are empty.
  Parts(const at::Tensor& cells, const at::Tensor& order, int64_t rows, int64_t size)
      : features(
            cells.gather(1, order.unsqueeze(2).expand_as(cells)).view({-1, size, kFeatureRank})) {
    present = (at::arange(order.size(1), order.options()) < rows)
                  .repeat({order.size(0)})
                  .view({-1, size, 1});
    counts = present.sum(1, true, at::kDouble);
    totals = features.sum(1, true);
  }

  // Finds each row's position along the line between the part's two clusters. The line starts along
  // the most varied channel. Each round points it from one cluster's mean to the other's.
  at::Tensor Positions(float largest) const {
    const auto [variation, channel] =
        (features.square().sum(1, true) * counts - totals.square()).max(2, true);
    const at::Tensor count = counts.clamp_min(1).to(at::kFloat);
    const at::Tensor margin =
        (variation.to(at::kFloat).clamp_min(0).sqrt() / count * kClusterMargin).clamp_min(1);
    at::Tensor direction = at::zeros_like(totals).scatter_(2, channel, largest);
    for (int round = 0; round < kClusterRounds; ++round) {
      const at::Tensor middle = (totals * direction).sum(2, true).to(at::kFloat) / count;
      const at::Tensor length = direction.square().sum(2, true).to(at::kFloat).clamp_min(1).sqrt();
      const at::Tensor gain = at::full_like(margin, largest) / (length * margin);
      // A row's side ranges from -largest, deep in one cluster, to +largest, deep in the other.
      const at::Tensor sides = ((features.bmm(direction.mT()).to(at::kFloat) - middle) * gain)
                                   .clamp_(-largest, largest)
                                   .round_()
                                   .mul_(present)
                                   .to(at::kDouble);
      const at::Tensor apart = sides.mT().bmm(features) * counts - totals * sides.sum(1, true);
      direction = Round(apart.to(at::kFloat), {2}, largest).values;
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
  // fp32 and fp64 features keep more bits, so that quantization does not amplify small changes.
  const float largest = features.element_size() > 2 ? 0x1p18F : kLargestFeature;
  const Rounded rounded =
      Round(finite - (finite.amax(1, true) + finite.amin(1, true)) / 2, {1, 2}, largest);
  const at::Tensor cells = at::constant_pad_nd(rounded.values, {0, 0, 0, places - rows});

  at::Tensor order =
      at::arange(places, features.options().dtype(at::kLong)).repeat({cells.size(0), 1});
  for (int64_t size = places; size > leaf; size /= 2) {
    const Parts parts(cells, order, rows, size);
    // Ties go to the lower row, and empty places stay last.
    const at::Tensor positions =
        parts.Positions(largest).to(at::kLong).masked_fill_(~parts.present, int64_t{1} << 48);
    const at::Tensor sorted =
        std::get<0>((positions.squeeze(2) * kCell + order.view({-1, size})).sort(1));
    order = sorted.remainder(kCell).view_as(order);
  }

  const Parts leaves(cells, order, rows, leaf);
  // The distances need not be exact. The last term allows for what 8-bit quantization removes.
  const at::Tensor squares =
      (leaves.features - leaves.totals / leaves.counts).to(at::kFloat).square().sum(2) +
      std::pow(largest / kLargestFeature, 2);
  const at::Tensor inverse = order.argsort(int64_t{1}).narrow(1, 0, rows);
  return {order.narrow(1, 0, rows), inverse,
          squares.sqrt().view_as(order).gather(1, inverse) * rounded.unit.squeeze(2)};
}

Ordered Order(const at::Tensor& features, int64_t leaf, at::IntArrayRef lengths) {
  std::vector<at::Tensor> orders;
  std::vector<at::Tensor> places;
  std::vector<at::Tensor> distances;
  int64_t first = 0;
  for (const at::Tensor& segment :
       features.split_with_sizes(LengthsOrWhole(lengths, features.size(2)), 2)) {
    for (const at::Tensor& rows : segment.split(kCell, 2)) {
      const Ordered cell = OrderCells(rows.flatten(0, 1), leaf);
      orders.push_back((cell.order + first).to(at::kInt));
      places.push_back((cell.places + first).to(at::kInt));
      distances.push_back(cell.distances);
      first += rows.size(2);
    }
  }
  const at::IntArrayRef shape = features.sizes().slice(0, 3);
  return {at::cat(orders, 1).view(shape), at::cat(places, 1).view(shape),
          at::cat(distances, 1).view(shape)};
}

}  // namespace

ContentGroups GroupByContent(const at::Tensor& query_features, const at::Tensor& key_features,
                             at::IntArrayRef query_lengths, at::IntArrayRef key_lengths) {
  const Ordered queries = Order(query_features, kQueryRun, query_lengths);
  const Ordered keys = Order(key_features, kKeyRun, key_lengths);
  return {queries.order, queries.places, keys.order, keys.places, keys.distances};
}

}  // namespace dsv::kernels::twins
