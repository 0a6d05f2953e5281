// Serves the dashboard: web pages that are built into the program, and the read-only routes that
// they poll. The routes of the cluster's pages are in coordinator/api/, since they need its state.

#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace httplib {
class Server;
struct Request;
}  // namespace httplib

namespace dsv::dashboard {

struct Content {
  std::string body;
  const char* type = "application/json";
};

// Answers GET requests whose path matches the regular expression `pattern`. The handler runs on
// several threads at once, and `server` decides who may call it.
void Route(httplib::Server& server, const std::string& pattern,
           const std::function<absl::StatusOr<Content>(const httplib::Request&)>& handler);

// Serves the file `page` of web/ at /, and all of that folder's files under /assets/.
void MountPage(httplib::Server& server, const std::string& page);

// Serves the page that compares the folders of `runs`, which needs no cluster.
void MountRuns(httplib::Server& server, const std::vector<std::filesystem::path>& runs);

// Parses a request's parameter `name`. An empty one is 0.
absl::StatusOr<int64_t> WholeNumber(const char* name, const std::string& text);

// Reads a sample. A worker wrote it, so it is served only if it is a video in the run's folder.
absl::StatusOr<Content> Video(const std::filesystem::path& run,
                              const std::filesystem::path& sample);

// Returns the contents of a file of web/, or of Chart.js. embed.cmake writes this function.
std::optional<std::string_view> FindAsset(std::string_view name);

}  // namespace dsv::dashboard
