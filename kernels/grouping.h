// Sorts queries and keys by their features, which are short projections of them. Neighbouring
// queries then need the same keys, and neighbouring keys are well approximated by their mean.
//
// Each cell of kCell consecutive rows is sorted separately, by recursively halving it into two
// clusters. No single row decides a halving, so small changes in the features move few rows. The
// features are first rounded to integers (of eight bits, for a 16-bit type). Integer sums are
// exact, so equal features give the same order on any device. These functions are not
// differentiable, and do not wait for the device.

#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/runs.h"

namespace dsv::kernels {

// Each tensor is [batch, heads, rows]. An `order` (int32) gives the row at each sorted position,
// and `places` is the inverse: the sorted position of each row.
struct ContentGroups {
  at::Tensor query_order;  // Each halving's parts, down to kQueryRun rows, are contiguous here.
  at::Tensor query_places;
  at::Tensor key_order;  // Each halving's parts, down to kKeyRun rows, are contiguous here.
  at::Tensor key_places;
  // fp32: the distance from each key's features to the mean of its run of kKeyRun sorted keys. It
  // measures how poorly that mean approximates the key.
  at::Tensor key_distances;
};

// Features are [batch, heads, rows, kFeatureRank], and non-finite values count as zero. If lengths
// are given, they divide the rows into segments, and no cell crosses a segment's boundary.
ContentGroups GroupByContent(const at::Tensor& query_features, const at::Tensor& key_features,
                             at::IntArrayRef query_lengths = {}, at::IntArrayRef key_lengths = {});

// Reorders `rows`, which is [batch, heads, rows, dim]. An undefined order changes nothing.
at::Tensor InOrder(const at::Tensor& rows, const at::Tensor& order);

}  // namespace dsv::kernels
