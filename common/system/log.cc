#include "common/system/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <memory>
#include <nlohmann/json.hpp>

#include "common/system/printable.h"

namespace dsv {
namespace {

std::string Quoted(std::string_view text) { return nlohmann::json(Printable(text)).dump(); }

class Logger {
 public:
  explicit Logger(const LogOptions& options)
      : format_(options.format),
        logger_(options.program, std::make_shared<spdlog::sinks::stderr_sink_mt>()) {
    logger_.set_level(ToSpdlog(options.level));
    logger_.set_pattern(format_ == LogFormat::kJson
                            ? R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","program":"%n",%v})"
                            : "%Y-%m-%dT%T.%eZ %l %n: %v",
                        spdlog::pattern_time_type::utc);
  }

  void Write(LogLevel level, std::string_view message, LogFields fields) {
    if (!logger_.should_log(ToSpdlog(level))) return;
    const std::string line =
        format_ == LogFormat::kJson ? AsJson(message, fields) : AsText(message, fields);
    logger_.log(ToSpdlog(level), spdlog::string_view_t(line));
  }

 private:
  static spdlog::level::level_enum ToSpdlog(LogLevel level) {
    constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                    spdlog::level::err};
    return kLevels.at(static_cast<size_t>(level));
  }

  static std::string AsJson(std::string_view message, LogFields fields) {
    std::string line = "\"message\":" + Quoted(message);
    for (const auto& [key, value] : fields)
      absl::StrAppend(&line, ",", Quoted(key), ":", Quoted(value));
    return line;
  }

  static std::string AsText(std::string_view message, LogFields fields) {
    std::string line = Printable(message);
    for (const auto& [key, value] : fields) {
      const bool bare = !value.empty() && value.find_first_of(" \"=") == std::string::npos;
      absl::StrAppend(&line, " ", key, "=", bare ? Printable(value) : Quoted(value));
    }
    return line;
  }

  LogFormat format_;
  spdlog::logger logger_;
};

// Never destroyed, since other threads may log while the program exits.
Logger& TheLogger() {
  static auto* const logger = new Logger({.program = "dsv"});
  return *logger;
}

}  // namespace

void InitLog(const LogOptions& options) { TheLogger() = Logger(options); }

void Log(LogLevel level, std::string_view message, LogFields fields) {
  TheLogger().Write(level, message, fields);
}

}  // namespace dsv
