#include "coordinator/campaign.h"

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "common/rpc/clock.h"
#include "common/system/log.h"
#include "common/system/status_macros.h"
#include "coordinator/store/schema.h"

namespace dsv::coordinator {

absl::StatusOr<UniqueFd> ClaimStateFolder(const std::filesystem::path& folder) {
  DSV_RETURN_IF_ERROR(CreateFolders(folder));
  absl::StatusOr<UniqueFd> lock = LockFile(folder / "lock");
  if (!absl::IsFailedPrecondition(lock.status())) return lock;
  return absl::FailedPreconditionError("another coordinator is using " + folder.string());
}

absl::StatusOr<std::shared_ptr<Leader>> LeadWithSqlite(const std::filesystem::path& folder,
                                                       const ClusterOptions& options) {
  const std::filesystem::path file = folder / kDatabaseFileName;
  if (!PathExists(file)) {
    LogInfo("there is no database, so this is a new cluster", {{"path", file.string()}});
  }
  DSV_ASSIGN_OR_RETURN(std::unique_ptr<Store> store, Store::Open(file));
  DSV_ASSIGN_OR_RETURN(std::unique_ptr<StoreReader> reader, StoreReader::Open(file));
  return std::make_shared<Leader>(options, std::move(store), std::move(reader));
}

Campaign::Campaign(std::string url, ClusterOptions options)
    : url_(std::move(url)), options_(std::move(options)) {}

absl::StatusOr<std::shared_ptr<Leader>> Campaign::Poll() {
  absl::StatusOr<std::shared_ptr<Leader>> leader = TryToLead();
  if (leader.ok()) last_error_.clear();
  if (leader.ok() || absl::IsInvalidArgument(leader.status()) ||
      absl::IsFailedPrecondition(leader.status())) {
    return leader;
  }
  database_.reset();
  if (leader.status().message() != last_error_) {
    last_error_ = std::string(leader.status().message());
    LogWarning("waiting for the database", {{"reason", last_error_}});
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<Leader>> Campaign::TryToLead() {
  if (!database_) {
    const std::string name =
        absl::StrCat("dsv-coordinator-", absl::Hex(absl::Uniform<uint64_t>(absl::BitGen())));
    DSV_ASSIGN_OR_RETURN(database_, OpenPostgres(url_, name));
    DSV_RETURN_IF_ERROR(MigratePostgres(*database_));
    election_.emplace(*database_);
  }
  DSV_ASSIGN_OR_RETURN(const std::optional<int64_t> term, election_->Poll(rpc::MonotonicNow()));
  if (!term) return nullptr;
  // While this coordinator was a standby, a newer release may have led and migrated the schema.
  DSV_RETURN_IF_ERROR(MigratePostgres(*database_));
  DSV_ASSIGN_OR_RETURN(std::unique_ptr<Store> store, Store::Open(std::move(database_), *term));
  LogInfo("leading", {{"term", *term}, {"cluster", store->cluster_id()}});
  return std::make_shared<Leader>(
      options_, std::move(store),
      std::make_unique<StoreReader>([url = url_] { return OpenPostgres(url, "dsv-reader"); }));
}

}  // namespace dsv::coordinator
