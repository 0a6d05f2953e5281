// One rank's attempt at a job, from its assignment to its last event.

#pragma once

#include "dsv/v1/trainer.pb.h"
#include "worker/engine/rank_model.h"
#include "worker/train/channel.h"

namespace dsv::trainer {

// Trains until the last step or an agreed stop, and says how far it came. `mesh` has
// joined, and is divided here.
v1::TrainingFinished RunAttempt(const v1::RankAssignment& assignment, Mesh& mesh, Channel& channel);

}  // namespace dsv::trainer
