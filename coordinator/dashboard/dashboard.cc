#include "coordinator/dashboard/dashboard.h"

#include <httplib.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job/proto_json.h"
#include "common/run/run_layout.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "coordinator/dashboard/assets.h"
#include "coordinator/dashboard/overview_json.h"
#include "coordinator/dashboard/run_json.h"

namespace dsv::dashboard {
namespace {

namespace fs = std::filesystem;

constexpr int kEventsPerPage = 2000;
constexpr int kLogLines = 1000;
constexpr size_t kMaxSampleBytes = size_t{256} << 20;

// Even if a job's text were ever taken for markup, it could run no script and reach no other host.
constexpr char kContentPolicy[] = "default-src 'self'; base-uri 'none'; frame-ancestors 'none'";

struct Content {
  std::string body;
  const char* type = "application/json";
};

using Request = httplib::Request;
using Handler = std::function<absl::StatusOr<Content>(const Request&)>;

int HttpStatus(const absl::Status& status) {
  if (absl::IsNotFound(status)) return 404;
  return absl::IsInvalidArgument(status) ? 400 : 503;
}

void Route(httplib::Server& server, const std::string& pattern, const Handler& handler) {
  server.Get(pattern, [handler](const Request& request, httplib::Response& response) {
    response.set_header("Content-Security-Policy", kContentPolicy);
    response.set_header("X-Content-Type-Options", "nosniff");
    response.set_header("Cache-Control", "no-store");
    const absl::StatusOr<Content> content = handler(request);
    if (content.ok()) return response.set_content(content->body, content->type);
    response.status = HttpStatus(content.status());
    response.set_content(absl::StrCat(content.status().message(), "\n"), "text/plain");
  });
}

absl::StatusOr<int64_t> Count(const char* name, const std::string& text) {
  int64_t value = 0;
  if (text.empty() || (absl::SimpleAtoi(text, &value) && value >= 0)) return value;
  return absl::InvalidArgumentError(absl::StrCat(name, " must be a whole number, 0 or more"));
}

absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message) {
  return MessageToJson(message);
}

template <typename Message>
absl::StatusOr<std::string> ToJson(const std::vector<Message>& messages) {
  std::vector<std::string> parts;
  for (const Message& message : messages) {
    DSV_ASSIGN_OR_RETURN(parts.emplace_back(), ToJson(message));
  }
  return absl::StrCat("[", absl::StrJoin(parts, ","), "]");
}

template <typename Value>
absl::StatusOr<std::string> ToJson(const absl::StatusOr<Value>& value) {
  if (!value.ok()) return value.status();
  return ToJson(*value);
}

absl::StatusOr<Content> Asset(const std::string& name) {
  constexpr std::pair<const char*, const char*> kTypes[] = {
      {".html", "text/html; charset=utf-8"},
      {".css", "text/css; charset=utf-8"},
      {".js", "text/javascript; charset=utf-8"},
      {".svg", "image/svg+xml"}};
  const std::optional<std::string_view> contents = FindAsset(name);
  for (const auto& [ending, type] : kTypes) {
    if (contents && absl::EndsWith(name, ending)) return Content{std::string(*contents), type};
  }
  return absl::NotFoundError("no such file");
}

absl::StatusOr<Content> Cluster(Source& source, const Request& request) {
  Pages pages;
  for (const auto& [name, page] :
       {std::pair("running", &pages.running), std::pair("waiting", &pages.waiting),
        std::pair("workers", &pages.workers)}) {
    DSV_ASSIGN_OR_RETURN(*page, Count(name, request.get_param_value(name)));
  }
  DSV_ASSIGN_OR_RETURN(const Overview overview, source.Cluster(pages));
  return Content{OverviewJson(overview)};
}

absl::StatusOr<Content> JobWithEvents(Source& source, const Request& request) {
  const std::string id = request.matches[1];
  DSV_ASSIGN_OR_RETURN(const int64_t after, Count("after", request.get_param_value("after")));
  DSV_ASSIGN_OR_RETURN(const std::string job, ToJson(source.Job(id)));
  DSV_ASSIGN_OR_RETURN(const auto events, source.Events(id, after, kEventsPerPage));
  DSV_ASSIGN_OR_RETURN(const std::string events_json, ToJson(events));
  DSV_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, source.SnapshotSteps(id));
  return Content{absl::StrCat(R"({"job":)", job, R"(,"events":)", events_json, R"(,"more":)",
                              events.size() == kEventsPerPage ? "true" : "false",
                              R"(,"snapshot_steps":[)", absl::StrJoin(steps, ","), "]}")};
}

absl::StatusOr<Content> Sparsity(Source& source, const Request& request) {
  DSV_ASSIGN_OR_RETURN(const int64_t step, Count("step", request.get_param_value("step")));
  DSV_ASSIGN_OR_RETURN(std::string json, ToJson(source.Snapshot(request.matches[1], step)));
  return Content{std::move(json)};
}

absl::StatusOr<Content> Layout(Source& source, const Request& request) {
  DSV_ASSIGN_OR_RETURN(const int64_t version, Count("the version", request.matches[2]));
  DSV_ASSIGN_OR_RETURN(std::string json, ToJson(source.Layout(request.matches[1], version)));
  return Content{std::move(json)};
}

absl::StatusOr<Content> Logs(Source& source, const Request& request) {
  DSV_ASSIGN_OR_RETURN(const int64_t after, Count("after", request.get_param_value("after")));
  DSV_ASSIGN_OR_RETURN(const std::string lines,
                       ToJson(source.LogTail(request.matches[1], after, kLogLines)));
  return Content{absl::StrCat(R"({"lines":)", lines, "}")};
}

// A worker wrote the sample, so it is served only if it is a video that is really inside the run.
absl::StatusOr<Content> Video(const fs::path& run, const fs::path& sample) {
  std::error_code ignored;  // A path that does not resolve comes back empty.
  const fs::path folder = fs::canonical(run, ignored);
  const fs::path video = fs::canonical(sample, ignored);
  const bool inside = !folder.empty() && std::ranges::mismatch(folder, video).in1 == folder.end();
  if (!inside || video.extension() != ".mp4" || !fs::is_regular_file(video, ignored)) {
    return absl::NotFoundError("the sample's video is not in the run's folder");
  }
  DSV_ASSIGN_OR_RETURN(std::string bytes, ReadFile(video, kMaxSampleBytes));
  return Content{std::move(bytes), "video/mp4"};
}

// A request names a sample by its event, never by a path.
absl::StatusOr<Content> SampleVideo(Source& source, const Request& request) {
  const std::string id = request.matches[1];
  DSV_ASSIGN_OR_RETURN(const int64_t sequence, Count("the event", request.matches[2]));
  DSV_ASSIGN_OR_RETURN(const v1::Job job, source.Job(id));
  DSV_ASSIGN_OR_RETURN(const auto events, source.Events(id, sequence - 1, 1));
  if (events.empty() || events[0].sequence() != sequence || !events[0].has_sample()) {
    return absl::NotFoundError(absl::StrCat("event ", sequence, " is not a sample"));
  }
  return Video(job.spec().output(), events[0].sample().path());
}

absl::StatusOr<Content> RunSummary(const fs::path& run, const Request& /*request*/) {
  DSV_ASSIGN_OR_RETURN(std::string json, RunJson(run));
  return Content{std::move(json)};
}

absl::StatusOr<Content> RunVideo(const fs::path& run, const Request& request) {
  DSV_ASSIGN_OR_RETURN(const int64_t step, Count("the step", request.matches[1]));
  DSV_ASSIGN_OR_RETURN(const int64_t prompt, Count("the prompt", request.matches[2]));
  DSV_ASSIGN_OR_RETURN(const std::vector<StoredSample> samples, ListSamples(run));
  for (const StoredSample& sample : samples) {
    if (sample.step == step && sample.prompt == prompt) return Video(run, sample.path);
  }
  return absl::NotFoundError("the run has no such sample");
}

void MountPage(httplib::Server& server, const std::string& page) {
  Route(server, "/", [page](const Request&) { return Asset(page); });
  Route(server, R"(/assets/([\w.]{1,64}))",
        [](const Request& request) { return Asset(request.matches[1]); });
}

}  // namespace

void MountRuns(httplib::Server& server, const std::vector<fs::path>& runs) {
  MountPage(server, "runs.html");
  Route(server, "/api/runs", [count = runs.size()](const Request&) {
    return Content{absl::StrCat(R"({"count":)", count, "}")};
  });
  for (size_t index = 0; index < runs.size(); ++index) {
    const std::string path = absl::StrCat("/api/runs/", index);
    Route(server, path, std::bind_front(RunSummary, runs[index]));
    Route(server, path + R"(/samples/(\d{1,18})/(\d{1,9}))",
          std::bind_front(RunVideo, runs[index]));
  }
}

void Mount(httplib::Server& server, Source& source) {
  MountPage(server, "index.html");
  const auto api = [&](const std::string& pattern, auto* handler) {
    Route(server, "/api" + pattern,
          [&source, handler](const Request& request) { return handler(source, request); });
  };
  const std::string job = "/jobs/([^/]{1,128})";
  api("/cluster", Cluster);
  api(job, JobWithEvents);
  api(job + "/sparsity", Sparsity);
  api(job + "/logs", Logs);
  api(job + R"(/layouts/(\d{1,18}))", Layout);
  api(job + R"(/samples/(\d{1,18}))", SampleVideo);
}

}  // namespace dsv::dashboard
