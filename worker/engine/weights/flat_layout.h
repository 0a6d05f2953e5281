// Packs parameters into one flat buffer, which FSDP (fully sharded data parallelism) cuts into
// equal shards, one for each rank.
//
// Tensor parallelism splits a weight matrix by its rows (outputs) or by its columns (inputs), and
// the buffer holds only this rank's part. Checkpoints must not depend on that split, so they store
// contiguous ranges of the whole, flattened matrix. Columns are not contiguous, so to read or write
// a matrix that is split by columns, the ranks trade their columns for whole rows.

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
  // Tensor parallelism must split all of `parameters` along the same axis. If it splits their
  // columns, they must all have the same number of columns.
  FlatLayout(const std::vector<model::Parameter*>& parameters, const Mesh& mesh);

  // The ranks over which the buffer is sharded.
  const attention::ProcessGroup& ranks() const { return ranks_; }
  int64_t elements() const { return elements_; }
  int64_t shard_elements() const { return elements_ / ranks_.size(); }

  // Makes each parameter's value a view into `values`, and its gradient a view into `gradients`.
  // Both buffers are unsharded. If a buffer is undefined, the views into it become undefined too.
  void Bind(const at::Tensor& values, const at::Tensor& gradients) const;

  // Reads this rank's shard from `source` into `shard`, without loading whole parameters.
  void Fill(const at::Tensor& shard, const WeightSource& source) const;
  // Copies `shard` to the host and appends it to `slices`. Ranks that hold the same shard each copy
  // a different part of it, so every element is copied by exactly one rank.
  void CopyOut(const at::Tensor& shard, std::vector<Slice>& slices) const;

 private:
  struct Member {
    model::Parameter* parameter;
    std::vector<int64_t> shape;  // The shape of this rank's tensor-parallel part.
    int64_t offset;
  };

  // Cuts `shard` into one view for each parameter in it. Each `begin` is an offset within this
  // rank's tensor-parallel part of the parameter.
  std::vector<Slice> Held(const at::Tensor& shard) const;
  // Returns the offset of `held`, a result of Held, within the whole parameter. The parameter must
  // not be split by columns.
  int64_t WholeBegin(const Slice& held) const;
  void FillColumns(const Slice& held, const WeightSource& source) const;
  Slice WholeRows(const Slice& held) const;

  attention::ProcessGroup ranks_;
  // The tensor-parallel group, or this rank alone if nothing is split.
  attention::ProcessGroup tensor_;
  attention::ProcessGroup replicas_;
  std::vector<Member> members_;
  int64_t elements_ = 0;
  // The number of columns per rank if the matrices are split by columns, and otherwise 0.
  int64_t columns_ = 0;
};

}  // namespace dsv::trainer
