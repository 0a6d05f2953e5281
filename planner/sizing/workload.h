// Turns a job's settings into the sizes that are needed to predict the job's time and memory.

#pragma once

#include <cstdint>

#include "attention/layout/links.h"
#include "attention/layout/shape.h"
#include "common/job/mesh_shape.h"
#include "dsv/v1/job_spec.pb.h"
#include "models/presets.h"

namespace dsv::planner {

// A job and its model. `tokens` is the number of video tokens in the job's largest clip.
struct JobSize {
  // `spec` must have its default values filled in, and `scheduling.device` set.
  v1::JobSpec spec;
  ModelShape model;
  int64_t tokens = 0;
  int64_t text_tokens = 512;

  MeshShape mesh() const { return MeshShape(spec.parallel()); }
  // The number of ranks (training processes) that share one clip: a context-parallel group.
  int group_ranks() const { return mesh().context_ranks(); }
  bool on_cpu() const { return spec.scheduling().device() == v1::DEVICE_KIND_CPU; }
  // The bytes per element of an activation.
  int element_bytes() const;
  // The bytes per element of master weights and gradients: 4, or 8 in an fp64 job.
  double master_bytes() const { return element_bytes() == 8 ? 8 : 4; }
  // The number of queries that share one list of selected keys in sparse attention. The value is
  // `sparsity.group_size` or, if that key is unset, a default for the device.
  int group_size() const;
  // The mean share of keys that a query attends to: `sparsity.density`, or layout::kUsualDensity.
  double density() const;
  // In each step, a context-parallel group runs passes() micro-batches of clips() clips each.
  int clips() const;
  int passes() const;
  // The sizes of the job's self-attention. `kept_row_bytes` and `spare_bytes` keep their defaults.
  layout::AttentionShape attention() const;
};

layout::Links DefaultLinks(v1::DeviceKind device);

}  // namespace dsv::planner
