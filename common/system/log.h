#pragma once

#include <absl/strings/str_cat.h>

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>

namespace dsv {

enum class LogFormat { kText, kJson };
enum class LogLevel { kInfo, kWarning, kError };

struct LogOptions {
  std::string program;  // Named on every line.
  LogFormat format = LogFormat::kText;
};

// Call this before starting threads. Until then, the default options apply.
void InitLog(const LogOptions& options);

// A named value: `key=value` in text, and a string member in JSON.
struct LogField {
  LogField(std::string_view key, const absl::AlphaNum& value)
      : key(key), value(value.data(), value.size()) {}
  template <std::same_as<std::string_view> Text>
  LogField(std::string_view key, Text value) : key(key), value(value) {}

  std::string key;
  std::string value;
};
using LogFields = std::initializer_list<LogField>;

// Writes one line to stderr, whatever characters the text holds. Thread-safe.
//   LogInfo("job started", {{"job", job_id}, {"ranks", 2}});
void Log(LogLevel level, std::string_view message, LogFields fields = {});

inline void LogInfo(std::string_view message, LogFields fields = {}) {
  Log(LogLevel::kInfo, message, fields);
}
inline void LogWarning(std::string_view message, LogFields fields = {}) {
  Log(LogLevel::kWarning, message, fields);
}
inline void LogError(std::string_view message, LogFields fields = {}) {
  Log(LogLevel::kError, message, fields);
}

}  // namespace dsv
