// Checked reading of JSON files that users supply. Include it from source files only: it is heavy.

#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace dsv {

// Says which key is wrong, what it holds and what is allowed.
class JsonError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Both throw JsonError for bad syntax, deep nesting or input past the limit. ReadJsonFile also
// throws it for an unreadable file.
nlohmann::json ParseJson(std::string_view text, int64_t max_values = INT64_MAX);
nlohmann::json ReadJsonFile(const std::filesystem::path& file, uintmax_t max_bytes = 1U << 31);
// Throws the JsonError for what the library's own parser threw.
[[noreturn]] void RefuseSyntax(const nlohmann::json::exception& error);

// A value and the keys that lead to it. Every accessor throws JsonError rather than convert.
// The document must outlive it.
class JsonField {
 public:
  explicit JsonField(const nlohmann::json& value, std::string path = "");

  // An absent key gives a field that is not `present`, as does null.
  JsonField operator[](const std::string& key) const;
  bool present() const { return !value_->is_null(); }

  std::vector<std::string> Keys() const;
  std::vector<JsonField> Elements() const;
  std::string String() const;
  // A path that stays inside the folder that it is relative to.
  std::string RelativePath() const;
  bool Boolean() const;
  double Number() const;
  int64_t Integer(int64_t min, int64_t max) const;
  std::vector<int64_t> Integers(int64_t min, int64_t max) const;

  [[noreturn]] void Refuse(std::string_view allowed) const;

 private:
  const nlohmann::json* value_;
  std::string path_;
};

// Checks the `format` and `format_version` keys with which each of our stored formats opens.
void CheckFormat(const JsonField& root, std::string_view format, int64_t newest_version);

}  // namespace dsv
