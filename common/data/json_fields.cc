#include "common/data/json_fields.h"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"

namespace dsv {
namespace {

using nlohmann::json;

constexpr int kMaxDepth = 32;
constexpr size_t kMaxShownBytes = 80;

// Limits the depth and the number of values before parsing. The JSON library's parser callback
// could do that, but it takes quadratic time on a long list of objects.
void CheckSize(std::string_view text, int64_t max_values) {
  int depth = 0;
  int64_t values = 1;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') quoted = !quoted;
    if (quoted) {
      if (letter == '\\') ++i;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kMaxDepth) {
      throw JsonError(absl::StrCat("nested more than ", kMaxDepth, " levels deep"));
    } else if ((letter == '[' || letter == '{' || letter == ',') && ++values > max_values) {
      throw JsonError(absl::StrCat("it has too many JSON values; allowed: at most ", max_values));
    }
  }
}

}  // namespace

json ParseJson(std::string_view text, int64_t max_values) {
  CheckSize(text, max_values);
  try {
    return json::parse(text);
  } catch (const json::exception& error) {
    RefuseSyntax(error);
  }
}

void RefuseSyntax(const json::exception& error) {
  // Drop the part of the library's message that quotes the input, which may be binary.
  const std::string_view message = error.what();
  throw JsonError(absl::StrCat(
      "not valid JSON: ",
      std::string(message.substr(0, std::min<size_t>(message.find("; last read"), 200)))));
}

json ReadJsonFile(const std::filesystem::path& file, uintmax_t max_bytes) {
  std::error_code error;
  const uintmax_t bytes = std::filesystem::file_size(file, error);
  if (error) throw JsonError(error.message());
  if (bytes > max_bytes) {
    throw JsonError(absl::StrCat("it has ", bytes, " bytes; allowed: at most ", max_bytes));
  }
  std::string text(bytes, '\0');
  if (!std::ifstream(file, std::ios::binary).read(text.data(), std::ssize(text))) {
    throw JsonError("it cannot be read");
  }
  return ParseJson(text);
}

JsonField::JsonField(const json& value, std::string path)
    : value_(&value), path_(std::move(path)) {}

JsonField JsonField::operator[](const std::string& key) const {
  static const json absent;
  if (!value_->is_object()) Refuse("an object");
  const auto found = value_->find(key);
  return JsonField(found == value_->end() ? absent : *found,
                   path_.empty() ? key : absl::StrCat(path_, ".", key));
}

std::vector<std::string> JsonField::Keys() const {
  if (!value_->is_object()) Refuse("an object");
  std::vector<std::string> keys;
  for (const auto& item : value_->items()) keys.push_back(item.key());
  return keys;
}

std::vector<JsonField> JsonField::Elements() const {
  if (!value_->is_array()) Refuse("a list");
  std::vector<JsonField> elements;
  for (const json& element : *value_) {
    elements.emplace_back(element, absl::StrCat(path_, "[", elements.size(), "]"));
  }
  return elements;
}

std::string JsonField::String() const {
  if (!value_->is_string()) Refuse("text");
  return value_->get<std::string>();
}

std::string JsonField::RelativePath() const {
  std::string text = String();
  const std::filesystem::path path(text);
  if (text.empty() || text.find('\0') != std::string::npos || path.is_absolute() ||
      std::find(path.begin(), path.end(), "..") != path.end()) {
    Refuse("a relative path inside the folder");
  }
  return text;
}

bool JsonField::Boolean() const {
  if (!value_->is_boolean()) Refuse("true or false");
  return value_->get<bool>();
}

double JsonField::Number() const {
  if (!value_->is_number()) Refuse("a number");
  return value_->get<double>();
}

int64_t JsonField::Integer(int64_t min, int64_t max) const {
  const bool fits = value_->is_number_unsigned() ? std::in_range<int64_t>(value_->get<uint64_t>())
                                                 : value_->is_number_integer();
  if (!fits || value_->get<int64_t>() < min || value_->get<int64_t>() > max) {
    Refuse(absl::StrCat("a whole number from ", min, " to ", max));
  }
  return value_->get<int64_t>();
}

std::vector<int64_t> JsonField::Integers(int64_t min, int64_t max) const {
  std::vector<int64_t> integers;
  for (const JsonField& element : Elements()) integers.push_back(element.Integer(min, max));
  return integers;
}

void JsonField::Refuse(std::string_view allowed) const {
  std::string shown = present() ? value_->dump(-1, ' ', /*ensure_ascii=*/true) : "missing";
  if (shown.size() > kMaxShownBytes) shown = shown.substr(0, kMaxShownBytes) + "...";
  throw JsonError(absl::StrCat(path_.empty() ? "the top level" : path_, " is ", shown,
                               "; allowed: ", std::string(allowed)));
}

void CheckFormat(const JsonField& root, std::string_view format, int64_t newest_version) {
  const JsonField name = root["format"];
  if (!name.present() || name.String() != format) name.Refuse(format);
  const JsonField version = root["format_version"];
  if (version.Integer(1, std::numeric_limits<int64_t>::max()) > newest_version) {
    version.Refuse(absl::StrCat("up to ", newest_version, " (a newer release of DSV wrote it)"));
  }
}

}  // namespace dsv
