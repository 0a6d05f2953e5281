#include "coordinator/store/store.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "common/rpc/clock.h"
#include "common/system/status_macros.h"
#include "coordinator/store/election.h"
#include "coordinator/store/job_record.h"
#include "coordinator/store/schema.h"

namespace dsv::coordinator {
namespace {

// Old events are downsampled within each series. Steps with a validation loss or a gradient check
// are rare, so they get their own series and are not lost among ordinary steps.
int SeriesOf(const v1::JobEvent& event) {
  constexpr int kValidatedSteps = 1000;
  constexpr int kCheckedSteps = 1001;
  if (event.step().has_validation_loss()) return kValidatedSteps;
  return event.step().has_gradient_check() ? kCheckedSteps : static_cast<int>(event.event_case());
}

template <typename Message>
std::optional<Message> First(std::vector<Message> messages) {
  if (messages.empty()) return std::nullopt;
  return std::move(messages.front());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::filesystem::path& file) {
  DSV_ASSIGN_OR_RETURN(std::unique_ptr<Database> database, OpenSqlite(file));
  DSV_RETURN_IF_ERROR(MigrateSqlite(*database));
  return Open(std::move(database), 0);
}

absl::StatusOr<std::unique_ptr<Store>> Store::Open(std::unique_ptr<Database> database,
                                                   int64_t term) {
  std::unique_ptr<Store> store(new Store(std::move(database)));
  store->term_ = term;
  DSV_ASSIGN_OR_RETURN(const auto rows, store->database_->Query("SELECT id FROM cluster", {}));
  if (!rows.empty()) store->cluster_id_ = rows[0][0].bytes;
  return store;
}

void Store::Write(const std::string& sql, const Database::Values& values) {
  if (status_.ok() && !std::exchange(in_transaction_, true)) status_ = database_->Run("BEGIN");
  if (status_.ok()) status_ = database_->Run(sql, values);
}

template <typename Message>
std::vector<Message> Store::Read(const std::string& sql, const Database::Values& values) {
  absl::StatusOr<std::vector<Message>> messages = ParseRows<Message>(database_->Query(sql, values));
  status_.Update(messages.status());
  return status_.ok() ? *std::move(messages) : std::vector<Message>();
}

absl::Status Store::Commit() {
  if (const absl::Time now = rpc::MonotonicNow();
      status_.ok() && term_ > 0 &&
      (in_transaction_ || now - renewed_at_ >= Election::kBeatInterval)) {
    status_ = RenewLease(*database_, term_);
    renewed_at_ = now;
  }
  if (status_.ok() && std::exchange(in_transaction_, false)) status_ = database_->Run("COMMIT");
  return status_;
}

void Store::SaveJob(const JobRecord& record) {
  const v1::Job& job = record.job();
  const std::string& output =
      record.real_output().empty() ? job.spec().output() : record.real_output();
  const int64_t ended = HasEnded(job.state()) ? std::max<int64_t>(job.end_time().seconds(), 1) : 0;
  Write(
      "INSERT INTO jobs (job_id, request_id, output, state, record, ended) "
      "VALUES (?, nullif(?, ''), ?, ?, ?, ?) ON CONFLICT (job_id) "
      "DO UPDATE SET state = excluded.state, record = excluded.record, ended = excluded.ended",
      {job.job_id(), record.request_id(), output, int64_t{job.state()}, &record, ended});
}

void Store::DeleteJob(const std::string& job_id) {
  for (const char* table : {"jobs", "events", "log_lines", "snapshots", "layouts"}) {
    Write(absl::StrCat("DELETE FROM ", table, " WHERE job_id = ?"), {job_id});
  }
}

void Store::SaveWorker(const WorkerRecord& record) {
  Write(
      "INSERT INTO workers VALUES (?, ?) "
      "ON CONFLICT (worker_id) DO UPDATE SET record = excluded.record",
      {record.worker().worker_id(), &record});
}

void Store::DeleteWorker(const std::string& worker_id) {
  Write("DELETE FROM workers WHERE worker_id = ?", {worker_id});
}

void Store::AddEvent(JobRecord& record, v1::JobEvent event) {
  const std::string& job_id = record.job().job_id();
  const int series = SeriesOf(event);
  const int64_t ordinal = ++(*record.mutable_series_lengths())[series];
  record.set_last_event(record.last_event() + 1);
  event.set_sequence(record.last_event());
  Write("INSERT INTO events VALUES (?, ?, ?, ?, ?)",
        {job_id, event.sequence(), int64_t{series}, ordinal, &event});
  Thin("events", "ordinal", job_id, ordinal, kRecentEvents, absl::StrCat(" AND series = ", series));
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
  Thin("snapshots", "ordinal", job_id, record.last_snapshot(), kRecentSnapshots);
}

void Store::SaveLayout(const std::string& job_id, const v1::Layout& layout) {
  Write(
      "INSERT INTO layouts VALUES (?, ?, ?) "
      "ON CONFLICT (job_id, version) DO UPDATE SET body = excluded.body",
      {job_id, layout.version(), &layout});
  Thin("layouts", "version", job_id, layout.version(), kRecentLayouts);
}

// Keeps the `recent` latest entries, and one in every `stride` of the older ones. Strides are
// powers of two, so a later call never wants an entry that an earlier call deleted.
void Store::Thin(const char* table, const char* column, const std::string& job_id, int64_t length,
                 int64_t recent, const std::string& condition) {
  if (length <= 2 * recent || length % (recent / 4) != 0) return;
  const int64_t old = length - recent;
  const uint64_t stride = std::bit_ceil(static_cast<uint64_t>((old + recent - 1) / recent));
  Write(absl::StrCat("DELETE FROM ", table, " WHERE job_id = ? AND ", column, " <= ? AND (", column,
                     " - 1) % ? != 0", condition),
        {job_id, old, static_cast<int64_t>(stride)});
}

std::vector<JobRecord> Store::OpenJobs() {
  return Read<JobRecord>("SELECT record FROM jobs WHERE ended = 0");
}

std::vector<JobRecord> Store::OpenJobsWithOutput(const std::string& output,
                                                 const std::string& real_output) {
  // Ended jobs are filtered here. With `ended` in the query, SQLite would use that column's index
  // and scan the whole queue.
  std::vector<JobRecord> records =
      Read<JobRecord>("SELECT record FROM jobs WHERE output IN (?, ?)", {output, real_output});
  std::erase_if(records, [](const JobRecord& record) { return HasEnded(record.job().state()); });
  return records;
}

std::vector<JobRecord> Store::JobsEndedBefore(absl::Time time, int64_t limit) {
  return Read<JobRecord>("SELECT record FROM jobs WHERE ended > 0 AND ended < ? LIMIT ?",
                         {absl::ToUnixSeconds(time), limit});
}

std::vector<v1::JobEvent> Store::EventsAfter(const std::string& job_id, int64_t sequence) {
  return Read<v1::JobEvent>(
      "SELECT body FROM events WHERE job_id = ? AND sequence > ? ORDER BY sequence",
      {job_id, sequence});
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
