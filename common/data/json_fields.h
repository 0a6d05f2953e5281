// Reads and validates users' JSON files. It is slow to compile, so include it only from .cc files.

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
// Rethrows an error from nlohmann's parser as a JsonError.
[[noreturn]] void RefuseSyntax(const nlohmann::json::exception& error);

// A JSON value and its path in the document, which must outlive this object. Every accessor throws
// JsonError if the value has the wrong type.
class JsonField {
 public:
  explicit JsonField(const nlohmann::json& value, std::string path = "");

  // If the key is absent or null, the returned field is not `present`.
  JsonField operator[](const std::string& key) const;
  bool present() const { return !value_->is_null(); }

  std::vector<std::string> Keys() const;
  std::vector<JsonField> Elements() const;
  std::string String() const;
  // Returns the value as a relative path, and throws if the path would escape its base folder.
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

// Checks the `format` and `format_version` keys that each of DSV's stored formats starts with.
void CheckFormat(const JsonField& root, std::string_view format, int64_t newest_version);

}  // namespace dsv
