// Packs parameters into one flat buffer, which FSDP (fully sharded data parallelism) cuts into
// equal shards, one for each rank (training process).
//
// Tensor parallelism splits a weight matrix by rows (outputs) or by columns (inputs), and the flat
// buffer holds only this rank's part of the matrix. Checkpoints must not depend on the split, so
// they store contiguous ranges of the whole, flattened matrix. Columns are not contiguous, so to
// load or save a matrix that is split by columns, the ranks convert between columns and whole rows
// with an all-to-all.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "models/parameters.h"
#include "worker/engine/mesh.h"
#include "worker/engine/weights/weight_source.h"

namespace dsv::trainer {

// A contiguous range of one flattened parameter, or of that parameter's optimiser state.
struct Slice {
  const model::Parameter* parameter = nullptr;
  int64_t begin = 0;
  at::Tensor values;
};

// Fill and CopyOut communicate, so all ranks of a tensor-parallel group must call them together.
class FlatLayout {
 public:
  // All of `parameters` must have the same tensor-parallel split: none, by rows or by columns.
  // Parameters that are split by columns must all have the same number of columns.
  FlatLayout(const std::vector<model::Parameter*>& parameters, const Mesh& mesh);

  // The ranks over which the flat buffer is sharded.
  const attention::ProcessGroup& ranks() const { return ranks_; }
  int64_t elements() const { return elements_; }
  int64_t shard_elements() const { return elements_ / ranks_.size(); }

  // Makes each parameter's value a view into `values`, and its gradient a view into `gradients`.
  // Both are unsharded flat buffers. Passing an undefined tensor clears the corresponding views.
  void Bind(const at::Tensor& values, const at::Tensor& gradients) const;

  // Reads this rank's shard from `source` into `shard`, without loading whole parameters.
  void Fill(const at::Tensor& shard, const WeightSource& source) const;
  // Copies `shard` to the host, and appends one Slice per parameter to `slices`. Ranks that hold
  // the same shard each copy a different part, so every element is copied by exactly one rank.
  void CopyOut(const at::Tensor& shard, std::vector<Slice>& slices) const;

 private:
  struct Member {
    model::Parameter* parameter;
    std::vector<int64_t> shape;  // The shape of this rank's tensor-parallel part of the parameter.
    int64_t offset;
  };

  // Returns a view of `shard` for each parameter that the shard overlaps. Each Slice::begin is an
  // offset within this rank's tensor-parallel part of the parameter.
  std::vector<Slice> Held(const at::Tensor& shard) const;
  // Returns the offset of `held`, a result of Held, within the whole parameter. The parameter must
  // not be split by columns.
  int64_t WholeBegin(const Slice& held) const;
  void FillColumns(const Slice& held, const WeightSource& source) const;
  Slice WholeRows(const Slice& held) const;

  attention::ProcessGroup ranks_;
  // The tensor-parallel group, or this rank alone if the parameters are not split.
  attention::ProcessGroup tensor_;
  attention::ProcessGroup replicas_;
  std::vector<Member> members_;
  int64_t elements_ = 0;
  // The number of columns per rank if the matrices are split by columns, and otherwise 0.
  int64_t columns_ = 0;
};

}  // namespace dsv::trainer
