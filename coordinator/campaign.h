// Makes a coordinator the leader: immediately with SQLite, and through an election with PostgreSQL.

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
  // is unreachable, and an error only if retrying cannot help.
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
