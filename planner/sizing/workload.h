// Turns a job's settings into the sizes that are needed to predict its time and memory.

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
  // The defaults must already be filled in, and `scheduling.device` must be set.
  v1::JobSpec spec;
  ModelShape model;
  int64_t tokens = 0;
  int64_t text_tokens = 512;

  MeshShape mesh() const { return MeshShape(spec.parallel()); }
  // The number of ranks in one context-parallel group.
  int group_ranks() const { return mesh().context_ranks(); }
  bool on_cpu() const { return spec.scheduling().device() == v1::DEVICE_KIND_CPU; }
  // The bytes per element of an activation.
  int element_bytes() const;
  // The bytes per element of master weights and gradients: 4, or 8 in an fp64 job.
  double master_bytes() const { return element_bytes() == 8 ? 8 : 4; }
  // The number of queries that share one list of selected keys in sparse attention. It is
  // `sparsity.group_size`, or a default for the device.
  int group_size() const;
  // The mean share of the keys that a query attends to: `sparsity.density`, or else kUsualDensity.
  double density() const;
  // A context-parallel group runs `passes` micro-batches per step, each of `clips` clips.
  int clips() const;
  int passes() const;
  // The sizes of the job's self-attention. The result's memory limits keep their default values.
  layout::AttentionShape attention() const;
};

// Returns the link speeds to assume until a job has measured its own.
layout::Links DefaultLinks(v1::DeviceKind device);

}  // namespace dsv::planner
