#include "attention/sparsity/measuring/key_unions.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <vector>

#include "attention/sparsity/device.h"
#include "kernels/selection.h"

namespace dsv::sparsity {

at::Tensor KeysRead(const kernels::SparsePattern& pattern, int64_t keys) {
  if (!pattern.tail) return pattern.selection;
  const kernels::Segments segments = pattern.segments.OrWhole(keys, keys);
  std::vector<int64_t> words(pattern.selection.size(3));
  for (const kernels::QuerySegment& segment : segments.queries) {
    for (const int64_t key : kernels::SlopeSample(segments, segment)) {
      words[key / 64] |= int64_t{1} << key % 64;
    }
  }
  return pattern.selection | Upload(words, pattern.selection.device());
}

at::Tensor UnionOfGroups(const at::Tensor& selection) {
  at::Tensor rest = selection;
  while (rest.size(-2) > 1) {
    // With an odd number of groups, the middle group is in both halves, which is harmless in an OR.
    const int64_t half = kernels::CeilDiv(rest.size(-2), 2);
    rest = rest.narrow(-2, 0, half) | rest.narrow(-2, rest.size(-2) - half, half);
  }
  return rest.squeeze(-2);
}

at::Tensor KeyUnionShares(const at::Tensor& selection, int64_t keys, int64_t levels) {
  const int64_t groups = selection.size(2);
  const int64_t parts = int64_t{1} << levels;
  const int64_t part_size = kernels::CeilDiv(groups, parts);
  std::vector<int64_t> members;  // Each part's group indices, padded by repeating the last index.
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t first = part * groups / parts;
    const int64_t last = std::max(first, (part + 1) * groups / parts - 1);
    for (int64_t i = 0; i < part_size; ++i) members.push_back(std::min(first + i, last));
  }

  at::Tensor unions = selection.index_select(2, Upload(members, selection.device()));
  std::vector<at::Tensor> shares(levels);
  for (int64_t level = levels - 1; level >= 0; --level) {
    unions = UnionOfGroups(unions.unflatten(2, {int64_t{2} << level, -1}));
    shares[level] = kernels::UnpackSelection(unions, keys).count_nonzero({2, 3}).to(at::kDouble) /
                    (keys * unions.size(2));
  }
  return at::stack(shares, 2);
}

}  // namespace dsv::sparsity
