#include "common/system/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <atomic>
#include <memory>
#include <nlohmann/json.hpp>

#include "common/system/printable.h"

namespace dsv {
namespace {

std::string Quoted(std::string_view text) { return nlohmann::json(Printable(text)).dump(); }

std::atomic<bool> as_json = false;

spdlog::logger MakeLogger(const LogOptions& options) {
  as_json = options.format == LogFormat::kJson;
  spdlog::logger logger(options.program, std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger.set_pattern(as_json ? R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","program":"%n",%v})"
                             : "%Y-%m-%dT%T.%eZ %l %n: %v",
                     spdlog::pattern_time_type::utc);
  return logger;
}

// The logger is never destroyed, since other threads may log while the program exits.
spdlog::logger& TheLogger() {
  static auto* const logger = new spdlog::logger(MakeLogger({.program = "dsv"}));
  return *logger;
}

}  // namespace

void InitLog(const LogOptions& options) {
  spdlog::logger& logger = TheLogger();
  logger = MakeLogger(options);
}

void Log(LogLevel level, std::string_view message, LogFields fields) {
  std::string line = as_json ? "\"message\":" + Quoted(message) : Printable(message);
  for (const auto& [key, value] : fields) {
    if (as_json) {
      absl::StrAppend(&line, ",", Quoted(key), ":", Quoted(value));
    } else {
      const bool bare = !value.empty() && value.find_first_of(" \"=") == std::string::npos;
      absl::StrAppend(&line, " ", key, "=", bare ? Printable(value) : Quoted(value));
    }
  }
  constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  TheLogger().log(kLevels.at(static_cast<size_t>(level)), spdlog::string_view_t(line));
}

}  // namespace dsv
