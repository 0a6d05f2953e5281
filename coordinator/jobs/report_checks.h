#pragma once

#include "absl/status/status.h"
#include "coordinator/store/records.pb.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv::coordinator {

// Returns INVALID_ARGUMENT, naming the bad value, if the job's current rank 0 could not have sent
// `event`. No event is stored or acted on until it has passed this check.
absl::Status CheckTrainerEvent(const v1::TrainerEvent& event, const JobRecord& record);

}  // namespace dsv::coordinator
