#include "common/system/printable.h"

#include <absl/strings/str_format.h>
#include <utf8cpp/utf8.h>

#include <cstdint>
#include <iterator>

namespace dsv {
namespace {

bool IsControl(uint32_t code) { return code < 0x20 || (code >= 0x7f && code <= 0x9f); }

bool BreaksOrReordersLine(uint32_t code) {
  return (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

void AppendCharacter(uint32_t code, std::string& result) {
  if (code == '\n') {
    result += "\\n";
  } else if (code == '\t') {
    result += "\\t";
  } else if (IsControl(code)) {
    absl::StrAppendFormat(&result, "\\x%02x", code);
  } else if (BreaksOrReordersLine(code)) {
    absl::StrAppendFormat(&result, "\\u%04x", code);
  } else {
    utf8::append(code, std::back_inserter(result));
  }
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string result;
  for (auto next = text.begin(); next != text.end();) {
    const auto invalid = utf8::find_invalid(next, text.end());
    while (next != invalid) AppendCharacter(utf8::next(next, invalid), result);
    if (next != text.end())
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<uint8_t>(*next++));
  }
  return result;
}

bool IsUtf8(std::string_view text) { return utf8::is_valid(text.begin(), text.end()); }

}  // namespace dsv
