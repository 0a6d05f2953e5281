// Runs one rank for one attempt, which is one launch of a job. Each restart is a new attempt.

#pragma once

#include "dsv/v1/trainer.pb.h"
#include "worker/engine/rank_model.h"
#include "worker/train/channel.h"

namespace dsv::trainer {

// Trains until the last step, or until the ranks agree to stop, and returns the step reached. The
// ranks in `mesh` must already be connected; this function forms their parallel groups.
v1::TrainingFinished RunAttempt(const v1::RankAssignment& assignment, Mesh& mesh, Channel& channel);

}  // namespace dsv::trainer
