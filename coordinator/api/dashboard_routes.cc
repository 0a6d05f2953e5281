// The routes of the dashboard's pages for the cluster and its jobs.

#include <httplib.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/proto_json.h"
#include "common/system/status_macros.h"
#include "coordinator/api/overview_json.h"
#include "coordinator/api/services.h"
#include "coordinator/dashboard/dashboard.h"

namespace dsv::coordinator {
namespace {

using dashboard::Content;
using dashboard::WholeNumber;
using httplib::Request;

constexpr int kEventsPerPage = 2000;
constexpr int kLogLines = 1000;

absl::StatusOr<int64_t> Parameter(const Request& request, const char* name) {
  return WholeNumber(name, request.get_param_value(name));
}

template <typename Message>
absl::StatusOr<std::string> ToJson(const std::vector<Message>& messages) {
  std::vector<std::string> parts;
  for (const Message& message : messages) {
    DSV_ASSIGN_OR_RETURN(parts.emplace_back(), MessageToJson(message));
  }
  return absl::StrCat("[", absl::StrJoin(parts, ","), "]");
}

absl::StatusOr<Content> Overview(Leader& leader, const Request& request) {
  OverviewPages pages;
  DSV_ASSIGN_OR_RETURN(pages.running, Parameter(request, "running"));
  DSV_ASSIGN_OR_RETURN(pages.waiting, Parameter(request, "waiting"));
  DSV_ASSIGN_OR_RETURN(pages.workers, Parameter(request, "workers"));
  DSV_ASSIGN_OR_RETURN(std::string json, OverviewJson(leader, pages));
  return Content{std::move(json)};
}

absl::StatusOr<Content> JobWithEvents(Leader& leader, const Request& request) {
  const std::string id = request.matches[1];
  DSV_ASSIGN_OR_RETURN(const int64_t after, Parameter(request, "after"));
  DSV_ASSIGN_OR_RETURN(const v1::Job job, leader.reader->GetJob(id));
  DSV_ASSIGN_OR_RETURN(const auto events, leader.reader->Events(id, after, kEventsPerPage));
  DSV_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, leader.reader->SnapshotSteps(id));
  DSV_ASSIGN_OR_RETURN(const std::string job_json, MessageToJson(job));
  DSV_ASSIGN_OR_RETURN(const std::string events_json, ToJson(events));
  return Content{absl::StrCat(R"({"job":)", job_json, R"(,"events":)", events_json, R"(,"more":)",
                              events.size() == kEventsPerPage ? "true" : "false",
                              R"(,"snapshot_steps":[)", absl::StrJoin(steps, ","), "]}")};
}

absl::StatusOr<Content> Snapshot(Leader& leader, const Request& request) {
  DSV_ASSIGN_OR_RETURN(const int64_t step, Parameter(request, "step"));
  DSV_ASSIGN_OR_RETURN(const auto sparsity, leader.reader->GetSparsity(request.matches[1], step));
  if (!sparsity.has_snapshot()) return absl::NotFoundError("no heads were profiled by that step");
  DSV_ASSIGN_OR_RETURN(std::string json, MessageToJson(sparsity.snapshot()));
  return Content{std::move(json)};
}

absl::StatusOr<Content> Layout(Leader& leader, const Request& request) {
  DSV_ASSIGN_OR_RETURN(const int64_t version, WholeNumber("the version", request.matches[2]));
  DSV_ASSIGN_OR_RETURN(const auto layout, leader.reader->GetLayout(request.matches[1], version));
  DSV_ASSIGN_OR_RETURN(std::string json, MessageToJson(layout));
  return Content{std::move(json)};
}

absl::StatusOr<Content> Logs(Leader& leader, const Request& request) {
  DSV_ASSIGN_OR_RETURN(const int64_t after, Parameter(request, "after"));
  DSV_ASSIGN_OR_RETURN(auto lines, leader.reader->LogTail(request.matches[1], after, kLogLines));
  DSV_ASSIGN_OR_RETURN(const std::string json, ToJson(lines));
  return Content{absl::StrCat(R"({"lines":)", json, "}")};
}

// A request names the sample by its event's number, so clients cannot ask for arbitrary paths.
absl::StatusOr<Content> SampleVideo(Leader& leader, const Request& request) {
  const std::string id = request.matches[1];
  DSV_ASSIGN_OR_RETURN(const int64_t sequence, WholeNumber("the event", request.matches[2]));
  DSV_ASSIGN_OR_RETURN(const v1::Job job, leader.reader->GetJob(id));
  DSV_ASSIGN_OR_RETURN(const auto events, leader.reader->Events(id, sequence - 1, 1));
  if (events.empty() || events[0].sequence() != sequence || !events[0].has_sample()) {
    return absl::NotFoundError(absl::StrCat("event ", sequence, " is not a sample"));
  }
  return dashboard::Video(job.spec().output(), events[0].sample().path());
}

}  // namespace

void MountDashboard(httplib::Server& server, const Leadership& leadership) {
  dashboard::MountPage(server, "index.html");
  const auto api = [&](const std::string& pattern, auto* handler) {
    dashboard::Route(server, "/api" + pattern, [&leadership, handler](const Request& request) {
      const auto leader = leadership.Get();
      return leader.ok() ? handler(**leader, request) : leader.status();
    });
  };
  const std::string job = "/jobs/([^/]{1,128})";
  api("/cluster", Overview);
  api(job, JobWithEvents);
  api(job + "/sparsity", Snapshot);
  api(job + "/logs", Logs);
  api(job + R"(/layouts/(\d{1,18}))", Layout);
  api(job + R"(/samples/(\d{1,18}))", SampleVideo);
}

}  // namespace dsv::coordinator
