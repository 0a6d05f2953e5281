#include "coordinator/dashboard/overview_json.h"

#include <nlohmann/json.hpp>

namespace dsv::dashboard {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxNameBytes = 100;
constexpr size_t kMaxReasonBytes = 300;
constexpr int kMaxSlots = 16;

std::string Cut(const std::string& text, size_t bytes) {
  return text.size() <= bytes ? text : text.substr(0, bytes) + "…";
}

Json Summary(const v1::Job& job) {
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

Json Summary(const v1::Worker& worker) {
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

template <typename Item>
Json Summaries(const std::vector<Item>& items) {
  Json summaries = Json::array();
  for (const Item& item : items) summaries.push_back(Summary(item));
  return summaries;
}

template <typename Item>
Json PageJson(const Page<Item>& page, int64_t size) {
  return {{"items", Summaries(page.items)},
          {"number", page.number},
          {"size", size},
          {"total", page.total}};
}

}  // namespace

std::string OverviewJson(const Overview& overview) {
  Json json = {{"running", PageJson(overview.running, Overview::kJobsPerPage)},
               {"waiting", PageJson(overview.waiting, Overview::kJobsPerPage)},
               {"ended", Summaries(overview.ended)},
               {"workers", PageJson(overview.workers, Overview::kWorkersPerPage)},
               {"worker_counts", Json::object()},
               {"slots", Json::object()}};
  for (const auto& [state, count] : overview.worker_counts) {
    json["worker_counts"][v1::WorkerState_Name(state)] = count;
  }
  for (const auto& [kind, slots] : overview.slots) {
    json["slots"][v1::DeviceKind_Name(kind)] = {slots.held, slots.total};
  }
  // A cut may have split a character.
  return json.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

}  // namespace dsv::dashboard
