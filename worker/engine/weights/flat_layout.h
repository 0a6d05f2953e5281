// Where some parameters lie in a flat buffer, and which of their elements a rank's shard holds.
//
// Split parameters lie there as this rank's parts. Files know nothing of that: they hold runs of
// the whole, flattened parameter. Of a matrix that is split by its inputs, the ranks of a
// tensor-parallel group hold the same rows' different columns, and trade them for whole rows.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "models/parameters.h"
#include "worker/engine/mesh.h"
#include "worker/engine/weights/weight_source.h"

namespace dsv::trainer {

// A run of one flattened parameter, or of state that is shaped like it.
struct Slice {
  const model::Parameter* parameter = nullptr;
  int64_t begin = 0;
  at::Tensor values;
};

// Every rank of a tensor-parallel group makes the same calls.
class FlatLayout {
 public:
  // The parameters are split alike and, if by their inputs, have equally many.
  FlatLayout(const std::vector<model::Parameter*>& parameters, const Mesh& mesh);

  // Those that share out the buffer.
  const attention::ProcessGroup& ranks() const { return ranks_; }
  int64_t elements() const { return elements_; }
  int64_t shard_elements() const { return elements_ / ranks_.size(); }

  // Points the parameters at their places in whole buffers. Either may be undefined.
  void Bind(const at::Tensor& values, const at::Tensor& gradients) const;

  // The ranks that hold one copy of the weights read each element once between them.
  void Fill(const at::Tensor& shard, const WeightSource& source) const;
  // Adds copies on the host. Over all of the job's ranks, they have each element once.
  void CopyOut(const at::Tensor& shard, std::vector<Slice>& slices) const;

 private:
  struct Member {
    model::Parameter* parameter;
    std::vector<int64_t> shape;  // Of this rank's part.
    int64_t offset;
  };

  // Views of `shard`, which begin within this rank's parts.
  std::vector<Slice> Held(const at::Tensor& shard) const;
  // Where that of a parameter that is not split by its inputs begins within the whole.
  int64_t WholeBegin(const Slice& held) const;
  void FillColumns(const Slice& held, const WeightSource& source) const;
  Slice WholeRows(const Slice& held) const;

  attention::ProcessGroup ranks_;
  attention::ProcessGroup tensor_;  // A group of one if the parameters are whole.
  attention::ProcessGroup replicas_;
  std::vector<Member> members_;
  int64_t elements_ = 0;
  int64_t columns_ = 0;  // Of this rank's part of a matrix that is split by its inputs; or else 0.
};

}  // namespace dsv::trainer
