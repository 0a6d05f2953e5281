#include "coordinator/dashboard/dashboard.h"

#include <httplib.h>

#include <algorithm>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"

namespace dsv::dashboard {
namespace {

namespace fs = std::filesystem;
using httplib::Request;

constexpr size_t kMaxSampleBytes = size_t{256} << 20;

// Even if a job's text were rendered as HTML, this stops it running scripts or contacting any host.
constexpr char kContentPolicy[] = "default-src 'self'; base-uri 'none'; frame-ancestors 'none'";

int HttpStatus(const absl::Status& status) {
  if (absl::IsNotFound(status)) return 404;
  return absl::IsInvalidArgument(status) ? 400 : 503;
}

absl::StatusOr<Content> Asset(const std::string& name) {
  constexpr std::pair<const char*, const char*> kTypes[] = {
      {".html", "text/html; charset=utf-8"},
      {".css", "text/css; charset=utf-8"},
      {".js", "text/javascript; charset=utf-8"},
      {".svg", "image/svg+xml"}};
  const std::optional<std::string_view> contents = FindAsset(name);
  for (const auto& [ending, type] : kTypes) {
    if (contents && name.ends_with(ending)) return Content{std::string(*contents), type};
  }
  return absl::NotFoundError("no such file");
}

}  // namespace

void Route(httplib::Server& server, const std::string& pattern,
           const std::function<absl::StatusOr<Content>(const Request&)>& handler) {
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

void MountPage(httplib::Server& server, const std::string& page) {
  Route(server, "/", [page](const Request&) { return Asset(page); });
  Route(server, R"(/assets/([\w.]{1,64}))",
        [](const Request& request) { return Asset(request.matches[1]); });
}

absl::StatusOr<int64_t> WholeNumber(const char* name, const std::string& text) {
  int64_t value = 0;
  if (text.empty() || (absl::SimpleAtoi(text, &value) && value >= 0)) return value;
  return Invalid(name, " must be a whole number, 0 or more");
}

absl::StatusOr<Content> Video(const fs::path& run, const fs::path& sample) {
  std::error_code ignored;  // `canonical` then returns an empty path on failure.
  const fs::path folder = fs::canonical(run, ignored);
  const fs::path video = fs::canonical(sample, ignored);
  const bool inside = !folder.empty() && std::ranges::mismatch(folder, video).in1 == folder.end();
  if (!inside || video.extension() != ".mp4" || !fs::is_regular_file(video, ignored)) {
    return absl::NotFoundError("the sample's video is not in the run's folder");
  }
  DSV_ASSIGN_OR_RETURN(std::string bytes, ReadFile(video, kMaxSampleBytes));
  return Content{std::move(bytes), "video/mp4"};
}

}  // namespace dsv::dashboard
