#include "coordinator/store/store.h"

#include <bit>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"
#include "coordinator/store/schema.h"

namespace dsv::coordinator {
namespace {

// Steps that validated are rare, and would be thinned away among the others.
constexpr int kValidatedStepSeries = 1000;

// Of the entries up to `old`, every `stride`th stays. Strides are powers of two, so a later round
// keeps only what earlier ones kept.
struct Thinning {
  int64_t old;
  int64_t stride;
};

std::optional<Thinning> ThinningDue(int64_t length, int64_t recent) {
  if (length <= 2 * recent || length % (recent / 4) != 0) return std::nullopt;
  const int64_t old = length - recent;
  const uint64_t stride = std::bit_ceil(static_cast<uint64_t>((old + recent - 1) / recent));
  return Thinning{old, static_cast<int64_t>(stride)};
}

template <typename Message>
std::optional<Message> First(std::vector<Message> messages) {
  if (messages.empty()) return std::nullopt;
  return std::move(messages.front());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::filesystem::path& file) {
  DSV_ASSIGN_OR_RETURN(std::unique_ptr<Database> database, Database::Open(file));
  DSV_RETURN_IF_ERROR(MigrateSchema(*database));
  return std::unique_ptr<Store>(new Store(std::move(database)));
}

void Store::Write(const std::string& sql, Database::Values values) {
  if (status_.ok() && !std::exchange(in_transaction_, true)) status_ = database_->Run("BEGIN");
  if (status_.ok()) status_ = database_->Run(sql, values);
}

template <typename Message>
std::vector<Message> Store::Read(const std::string& sql, Database::Values values) {
  std::vector<Message> messages;
  status_.Update(database_->Run(sql, values, [&](const Database::Row& row) {
    return row.Parse(0, messages.emplace_back());
  }));
  if (!status_.ok()) messages.clear();
  return messages;
}

absl::Status Store::Commit() {
  if (status_.ok() && std::exchange(in_transaction_, false)) status_ = database_->Run("COMMIT");
  return status_;
}

void Store::SaveJob(const JobRecord& record) {
  const v1::Job& job = record.job();
  Write(
      "INSERT INTO jobs (job_id, request_id, output, state, record) "
      "VALUES (?, nullif(?, ''), ?, ?, ?) "
      "ON CONFLICT (job_id) DO UPDATE SET state = excluded.state, record = excluded.record",
      {job.job_id(), record.request_id(), job.spec().output(), int64_t{job.state()}, &record});
}

void Store::DeleteJob(const std::string& job_id) {
  for (const char* table : {"jobs", "events", "log_lines", "snapshots", "layouts"}) {
    Write(absl::StrCat("DELETE FROM ", table, " WHERE job_id = ?"), {job_id});
  }
}

void Store::SaveWorker(const WorkerRecord& record) {
  Write("INSERT INTO workers VALUES (?, ?) ON CONFLICT DO UPDATE SET record = excluded.record",
        {record.worker().worker_id(), &record});
}

void Store::DeleteWorker(const std::string& worker_id) {
  Write("DELETE FROM workers WHERE worker_id = ?", {worker_id});
}

void Store::AddEvent(JobRecord& record, v1::JobEvent event) {
  const std::string& job_id = record.job().job_id();
  const int series = event.step().has_validation_loss() ? kValidatedStepSeries
                                                        : static_cast<int>(event.event_case());
  const int64_t ordinal = ++(*record.mutable_series_lengths())[series];
  record.set_last_event(record.last_event() + 1);
  event.set_sequence(record.last_event());
  Write("INSERT INTO events VALUES (?, ?, ?, ?, ?)",
        {job_id, event.sequence(), int64_t{series}, ordinal, &event});
  if (const auto thinning = ThinningDue(ordinal, kRecentEvents)) {
    Write(
        "DELETE FROM events "
        "WHERE job_id = ? AND series = ? AND ordinal <= ? AND (ordinal - 1) % ? != 0",
        {job_id, int64_t{series}, thinning->old, thinning->stride});
  }
}

void Store::AddLogLine(JobRecord& record, v1::LogLine line) {
  const std::string& job_id = record.job().job_id();
  record.set_last_log_line(record.last_log_line() + 1);
  line.set_sequence(record.last_log_line());
  Write("INSERT INTO log_lines VALUES (?, ?, ?)", {job_id, line.sequence(), &line});
  if (line.sequence() > kLogLines) {
    Write("DELETE FROM log_lines WHERE job_id = ? AND sequence <= ?",
          {job_id, line.sequence() - kLogLines});
  }
}

void Store::AddSnapshot(JobRecord& record, const v1::SparsitySnapshot& snapshot) {
  const std::string& job_id = record.job().job_id();
  record.set_last_snapshot(record.last_snapshot() + 1);
  Write("INSERT INTO snapshots VALUES (?, ?, ?, ?)",
        {job_id, record.last_snapshot(), snapshot.step(), &snapshot});
  if (const auto thinning = ThinningDue(record.last_snapshot(), kRecentSnapshots)) {
    Write("DELETE FROM snapshots WHERE job_id = ? AND ordinal <= ? AND (ordinal - 1) % ? != 0",
          {job_id, thinning->old, thinning->stride});
  }
}

void Store::SaveLayout(const std::string& job_id, const v1::Layout& layout) {
  Write("INSERT OR REPLACE INTO layouts VALUES (?, ?, ?)", {job_id, layout.version(), &layout});
  if (const auto thinning = ThinningDue(layout.version(), kRecentLayouts)) {
    Write("DELETE FROM layouts WHERE job_id = ? AND version <= ? AND (version - 1) % ? != 0",
          {job_id, thinning->old, thinning->stride});
  }
}

std::vector<JobRecord> Store::OpenJobs() {
  return Read<JobRecord>("SELECT record FROM jobs WHERE state NOT IN (?, ?, ?)",
                         {int64_t{v1::JOB_STATE_SUCCEEDED}, int64_t{v1::JOB_STATE_FAILED},
                          int64_t{v1::JOB_STATE_CANCELLED}});
}

std::vector<JobRecord> Store::JobsWithOutput(const std::string& output) {
  return Read<JobRecord>("SELECT record FROM jobs WHERE output = ?", {output});
}

std::optional<JobRecord> Store::FindJob(const std::string& job_id) {
  return First(Read<JobRecord>("SELECT record FROM jobs WHERE job_id = ?", {job_id}));
}

std::optional<JobRecord> Store::FindRequest(const std::string& request_id) {
  return First(Read<JobRecord>("SELECT record FROM jobs WHERE request_id = ?", {request_id}));
}

std::vector<WorkerRecord> Store::Workers() {
  return Read<WorkerRecord>("SELECT record FROM workers");
}

std::optional<v1::SparsitySnapshot> Store::NewestSnapshot(const std::string& job_id) {
  return First(Read<v1::SparsitySnapshot>(
      "SELECT body FROM snapshots WHERE job_id = ? ORDER BY ordinal DESC LIMIT 1", {job_id}));
}

std::optional<v1::Layout> Store::FindLayout(const std::string& job_id, int64_t version) {
  return First(Read<v1::Layout>("SELECT body FROM layouts WHERE job_id = ? AND version = ?",
                                {job_id, version}));
}

}  // namespace dsv::coordinator
