// `dsv doctor --links` measures the link speed between every pair of a cluster's workers.

#pragma once

#include <string>
#include <vector>

#include "client/commands/doctor/finding.h"
#include "client/job_client.h"

namespace dsv::client {

struct WorkerLink {
  std::string from;
  std::string to;
  double gigabits_per_second = 0;  // In each direction at once.
};

struct LinkCheck {
  std::vector<Finding> findings;
  std::vector<WorkerLink> links;
};

// Runs a test job on one free slot of each worker, without disturbing other jobs, then deletes it.
LinkCheck CheckLinks(JobClient& client);

// Turns a finished test into findings. `workers` names each rank's worker.
LinkCheck JudgeLinks(const v1::LinkTest& test, const std::vector<std::string>& workers);

}  // namespace dsv::client
