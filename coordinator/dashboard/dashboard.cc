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
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "coordinator/dashboard/assets.h"
#include "coordinator/dashboard/overview_json.h"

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

// A sample is named by its event, never by a path; and since a worker wrote that event, only a
// video that is really inside the job's folder is served.
absl::StatusOr<Content> SampleVideo(Source& source, const Request& request) {
  const std::string id = request.matches[1];
  DSV_ASSIGN_OR_RETURN(const int64_t sequence, Count("the event", request.matches[2]));
  DSV_ASSIGN_OR_RETURN(const v1::Job job, source.Job(id));
  DSV_ASSIGN_OR_RETURN(const auto events, source.Events(id, sequence - 1, 1));
  if (events.empty() || events[0].sequence() != sequence || !events[0].has_sample()) {
    return absl::NotFoundError(absl::StrCat("event ", sequence, " is not a sample"));
  }
  std::error_code ignored;  // A path that does not resolve comes back empty.
  const fs::path folder = fs::canonical(job.spec().output(), ignored);
  const fs::path video = fs::canonical(events[0].sample().path(), ignored);
  const bool inside = !folder.empty() && std::ranges::mismatch(folder, video).in1 == folder.end();
  if (!inside || video.extension() != ".mp4" || !fs::is_regular_file(video, ignored)) {
    return absl::NotFoundError("the sample's video is not in the job's folder");
  }
  DSV_ASSIGN_OR_RETURN(std::string bytes, ReadFile(video, kMaxSampleBytes));
  return Content{std::move(bytes), "video/mp4"};
}

}  // namespace

void Mount(httplib::Server& server, Source& source) {
  Route(server, "/", [](const Request&) { return Asset("index.html"); });
  Route(server, R"(/assets/([\w.]{1,64}))",
        [](const Request& request) { return Asset(request.matches[1]); });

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
