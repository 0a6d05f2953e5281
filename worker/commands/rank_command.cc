#include <c10/util/Exception.h>

#include <cstdlib>
#include <exception>
#include <new>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/job/job_spec.h"
#include "common/system/files.h"
#include "common/system/log.h"
#include "common/system/printable.h"
#include "worker/commands/commands.h"
#include "worker/engine/device.h"
#include "worker/engine/mesh.h"
#include "worker/io/errors.h"
#include "worker/train/attempt.h"
#include "worker/train/channel.h"
#include "worker/train/link_test.h"

namespace dsv::trainer {
namespace {

constexpr char kMemoryAdvice[] =
    "\nOut of memory: set training.recompute to all, raise training.offload_blocks or, for a LoRA, "
    "training.stream_blocks; lower training.micro_batch_size, use more ranks, or prepare smaller "
    "clips. training.frozen_weights: fp8 helps a LoRA too, but changes results.";

// Describes the current exception, so it must be called from a catch block.
v1::TrainingFailed DescribeFailure() {
  v1::TrainingFailed failed;
  const auto set = [&](const std::string& message, bool retryable) {
    failed.set_message(Printable(message));
    failed.set_retryable(retryable);
  };
  try {
    throw;
  } catch (const JobError& error) {
    set(error.what(), error.transient());
    failed.set_storage(error.transient());
  } catch (const c10::OutOfMemoryError& error) {
    set(absl::StrCat(error.what_without_backtrace(), kMemoryAdvice), false);
  } catch (const std::bad_alloc& error) {
    set(absl::StrCat(error.what(), kMemoryAdvice), false);
  } catch (const c10::DistError& error) {
    set(error.what_without_backtrace(), true);
  } catch (const c10::AcceleratorError& error) {
    set(error.what_without_backtrace(), true);  // A retry on another GPU may succeed.
  } catch (const c10::Error& error) {
    set(error.what_without_backtrace(), false);
  } catch (const std::exception& error) {
    set(error.what(), true);
  }
  return failed;
}

v1::RankAssignment Checked(v1::RankAssignment assignment) {
  if (assignment.rank() < 0 || assignment.rank() >= assignment.ranks()) {
    throw JobError(
        absl::StrCat("the assignment is for rank ", assignment.rank(), " of ", assignment.ranks()));
  }
  if (!assignment.nodes().empty() && assignment.nodes_size() != assignment.ranks()) {
    throw JobError(absl::StrCat("the assignment names the nodes of ", assignment.nodes_size(),
                                " ranks, but has ", assignment.ranks()));
  }
  if (assignment.attempt_folder().empty()) throw JobError("the assignment names no folder");
  assignment.mutable_spec()->mutable_parallel()->set_ranks(assignment.ranks());
  *assignment.mutable_spec() = OrThrow(CompleteJobSpec(assignment.spec()));
  return assignment;
}

void Join(const RankFlags& flags, const v1::RankAssignment& assignment, Mesh& mesh) {
  mesh.Join({.rank = assignment.rank(),
             .ranks = assignment.ranks(),
             .store_host = assignment.store_host(),
             .store_port = assignment.store_port(),
             .store_fd = flags.store_fd,
             .address = flags.address,
             .device = OpenDevice(flags.compute.device, flags.compute.threads)},
            {assignment.nodes().begin(), assignment.nodes().end()});
}

// Keeps this rank alive until no other rank needs to communicate with it.
void WaitForPeers(const Mesh& mesh) {
  try {
    mesh.job.Barrier();
  } catch (const c10::DistError&) {
    return;  // Another rank has passed the barrier and exited, which is harmless.
  }
}

}  // namespace

void RunRank(const RankFlags& flags) {
  Channel& channel = Channel::Open(flags.channel_fd);
  Mesh mesh;  // Never destroyed: closing a group can wait for a peer that is gone.
  v1::TrainerEvent last;
  try {
    const v1::RankAssignment assignment = Checked(channel.AwaitAssignment());
    // If a coordinator started the job, it has already created the folder and its token.
    if (assignment.folder_token().empty()) OrThrow(CreateFolders(assignment.attempt_folder()));
    std::optional<LinkTest> link_test;
    if (assignment.spec().test_links()) link_test.emplace();
    channel.SendProgress(v1::ACTIVITY_LOADING);
    Join(flags, assignment, mesh);
    if (link_test) link_test->Run(assignment, mesh, channel);
    v1::TrainingFinished finished;
    finished.set_step(assignment.spec().steps());
    if (!link_test) finished = RunAttempt(assignment, mesh, channel);
    WaitForPeers(mesh);
    *last.mutable_finished() = finished;
    LogInfo("finished", {{"step", finished.step()}});
  } catch (const std::exception&) {
    *last.mutable_failed() = DescribeFailure();
    LogError(last.failed().message());
  }
  channel.Send(last);
  std::_Exit(last.has_finished() ? EXIT_SUCCESS : EXIT_FAILURE);
}

}  // namespace dsv::trainer
