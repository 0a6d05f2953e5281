#include "coordinator/api/overview_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>

#include "common/system/status_macros.h"

namespace dsv::coordinator {
namespace {

using Json = nlohmann::json;

constexpr int64_t kJobsPerPage = 50;
constexpr int64_t kWorkersPerPage = 32;
constexpr size_t kMaxNameBytes = 100;
constexpr size_t kMaxReasonBytes = 300;
constexpr int kMaxSlots = 16;

std::string Cut(const std::string& text, size_t bytes) {
  return text.size() <= bytes ? text : text.substr(0, bytes) + "…";
}

Json Summary(const JobRecord& record) {
  const v1::Job& job = record.job();
  const v1::JobSpec& spec = job.spec();
  Json summary = {
      {"job_id", job.job_id()},
      {"name", Cut(spec.name(), kMaxNameBytes)},
      {"state", v1::JobState_Name(job.state())},
      {"reason", Cut(job.state_reason(), kMaxReasonBytes)},
      {"ranks", job.placements().empty() ? spec.parallel().ranks() : job.placements_size()},
      {"priority", spec.scheduling().priority()},
      {"step", job.last_step().step()},
      {"steps", spec.steps()},
      {"submitted", job.create_time().seconds()}};
  if (job.has_last_step()) {
    summary["loss"] = job.last_step().loss();
    summary["density"] = job.last_step().density();
  }
  if (job.has_seconds_left()) summary["seconds_left"] = job.seconds_left();
  if (job.has_end_time()) summary["ended"] = job.end_time().seconds();
  return summary;
}

Json Summary(const Member& member) {
  const v1::Worker worker = member.Describe();
  Json slots = Json::array();
  for (const v1::Slot& slot : worker.slots()) {
    if (slots.size() == kMaxSlots) break;
    Json shown = {{"device", Cut(slot.device_name(), kMaxNameBytes)}, {"job_id", slot.job_id()}};
    if (slot.has_utilization()) {
      shown["busy"] = slot.utilization();
      shown["memory"] = {slot.memory_used_bytes(), slot.memory_bytes()};
    }
    slots.push_back(std::move(shown));
  }
  return {{"worker_id", worker.worker_id()},
          {"address", worker.address()},
          {"state", v1::WorkerState_Name(worker.state())},
          {"reason", Cut(worker.state_reason(), kMaxReasonBytes)},
          {"more_slots", worker.slots_size() - std::ssize(slots)},
          {"slots", slots}};
}

// Each entry is a tuple of sort keys that ends in a pointer to its item. Only one page is sorted.
template <typename Entry>
Json Page(std::vector<Entry>& all, int64_t wanted, int64_t size) {
  const int64_t number = std::min(wanted, std::max<int64_t>(std::ssize(all) - 1, 0) / size);
  const auto first = all.begin() + number * size;
  const auto end = first + std::min(size, all.end() - first);
  std::nth_element(all.begin(), first, all.end());
  std::partial_sort(first, end, all.end());
  Json items = Json::array();
  for (auto entry = first; entry != end; ++entry) {
    items.push_back(Summary(*std::get<std::tuple_size_v<Entry> - 1>(*entry)));
  }
  return {{"items", items}, {"number", number}, {"size", size}, {"total", all.size()}};
}

// Lists running jobs newest first, and waiting jobs in queue order with paused jobs last.
void AddJobs(const Cluster& cluster, const OverviewPages& pages, Json& json) {
  std::vector<std::tuple<int64_t, const JobRecord*>> running;
  std::vector<std::tuple<bool, int, int64_t, const JobRecord*>> waiting;
  for (const auto& [id, job] : cluster.open_jobs()) {
    const JobRecord& record = job.record();
    if (record.has_attempt()) {
      running.emplace_back(-record.queue_position(), &record);
    } else {
      waiting.emplace_back(job.state() == v1::JOB_STATE_PAUSED, -job.spec().scheduling().priority(),
                           record.queue_position(), &record);
    }
  }
  json["running"] = Page(running, pages.running, kJobsPerPage);
  json["waiting"] = Page(waiting, pages.waiting, kJobsPerPage);
}

// Workers that cannot take new ranks are listed first.
void AddWorkers(const Membership& membership, int64_t page, Json& json) {
  std::vector<std::tuple<bool, size_t, const Member*>> workers;
  std::map<std::string, int> counts;
  std::map<std::string, std::array<size_t, 2>> slots;  // Used and total slots, by device kind.
  for (const auto& [id, member] : membership.members()) {
    workers.emplace_back(member.takes_ranks(), workers.size(), &member);
    ++counts[v1::WorkerState_Name(member.state())];
    if (member.lost) continue;
    auto& [held, offered] = slots[v1::DeviceKind_Name(member.AsNode().kind)];
    offered += member.slots.size();
    for (const SlotUse& slot : member.slots) held += !slot.free();
  }
  json["workers"] = Page(workers, page, kWorkersPerPage);
  json["worker_counts"] = counts;
  json["slots"] = slots;
}

}  // namespace

absl::StatusOr<std::string> OverviewJson(Leader& leader, const OverviewPages& pages) {
  Json json = {{"ended", Json::array()}};
  DSV_RETURN_IF_ERROR(leader.loop.Inspect([&](const Cluster& cluster) {
    AddJobs(cluster, pages, json);
    AddWorkers(cluster.membership(), pages.workers, json);
  }));
  DSV_ASSIGN_OR_RETURN(const auto ended, leader.reader->EndedJobs(kJobsPerPage));
  for (const JobRecord& record : ended) json["ended"].push_back(Summary(record));
  // Truncating a name may have split a UTF-8 character, so invalid bytes are dropped.
  return json.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

}  // namespace dsv::coordinator
