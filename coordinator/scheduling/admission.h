#pragma once

#include <filesystem>
#include <map>

#include "absl/status/statusor.h"
#include "coordinator/scheduling/path_roots.h"
#include "coordinator/store/records.pb.h"

namespace dsv::coordinator {

inline constexpr size_t kMaxSpecBytes = 64 << 10;

// The most that the cluster offers of one kind of device.
struct Devices {
  int64_t memory_bytes = 0;  // The memory of one slot, or 0 if it is unknown.
  int per_node = 1;
};

using Hardware = std::map<v1::DeviceKind, Devices>;

// Returns the device for a job that names none: GPUs if the cluster has any. The result is
// unspecified until a worker has registered.
v1::DeviceKind DefaultDevice(const Hardware& hardware);

// A job that may be queued, but has no id or state yet.
struct Candidate {
  JobRecord record;
  // Says why the job would damage the files in its output folder. It is reported only if no other
  // job is using that folder.
  absl::Status objection;
  // A coordinator or a worker still claims the output for `record.previous_owner`.
  bool output_in_use = false;
};

// Completes a spec, and checks what can be known before the job starts: its keys, paths, data,
// model and memory needs. It reads shared storage, so it may be slow. It changes nothing.
absl::StatusOr<Candidate> Admit(const v1::JobSpec& submitted, const PathRoots& roots,
                                const Hardware& hardware);

}  // namespace dsv::coordinator
