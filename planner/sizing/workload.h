// From a job's spec to the sizes that the cost and memory models take.

#pragma once

#include <cstdint>

#include "attention/layout/cost_model.h"
#include "common/job/mesh_shape.h"
#include "dsv/v1/job_spec.pb.h"
#include "models/presets.h"

namespace dsv::planner {

// A job at its largest clip.
struct JobSize {
  // With defaults filled in and the device chosen.
  v1::JobSpec spec;
  ModelShape model;
  int64_t tokens = 0;
  int64_t text_tokens = 512;

  MeshShape mesh() const { return MeshShape(spec.parallel()); }
  // The ranks of one context-parallel group.
  int group_ranks() const { return mesh().context_ranks(); }
  bool on_cpu() const { return spec.scheduling().device() == v1::DEVICE_KIND_CPU; }
  // Of activations.
  int element_bytes() const;
  // The spec's, or else what suits the device.
  int group_size() const;
  // The mean that the spec names, or else the one that is assumed before any is measured.
  double density() const;
  // Clips that a group takes at once, and the times that it does so in a step.
  int clips() const;
  int passes() const;
};

layout::Workload MakeWorkload(const JobSize& job, const layout::Costs& costs);

layout::Links DefaultLinks(v1::DeviceKind device);

}  // namespace dsv::planner
