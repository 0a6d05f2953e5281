// How a coordinator comes to lead: at once with SQLite, and by an election with PostgreSQL.

#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "common/system/files.h"
#include "coordinator/cluster/leader.h"
#include "coordinator/store/election.h"

namespace dsv::coordinator {

inline constexpr char kDatabaseFileName[] = "coordinator.db";

// Keeps other coordinators out of `folder` for as long as the descriptor is open.
absl::StatusOr<UniqueFd> ClaimStateFolder(const std::filesystem::path& folder);

absl::StatusOr<std::shared_ptr<Leader>> LeadWithSqlite(const std::filesystem::path& folder,
                                                       const ClusterOptions& options);

class Campaign {
 public:
  Campaign(std::string url, ClusterOptions options);

  // Call this a few times a second. It returns null while another coordinator leads or PostgreSQL
  // is away, and an error only if waiting would not cure it.
  absl::StatusOr<std::shared_ptr<Leader>> Poll();

 private:
  absl::StatusOr<std::shared_ptr<Leader>> TryToLead();

  const std::string url_;
  const ClusterOptions options_;
  std::unique_ptr<Database> database_;
  std::optional<Election> election_;
  std::string last_error_;
};

}  // namespace dsv::coordinator
