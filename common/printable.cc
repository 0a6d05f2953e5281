#include "common/printable.h"

#include <absl/strings/str_format.h>

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

namespace dsv {
namespace {

struct Character {
  uint32_t code;
  size_t bytes;
};

std::optional<Character> DecodeFirst(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return Character{lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return std::nullopt;
  uint32_t code = lead & (0x7f >> bytes);
  for (const char byte : text.substr(1, bytes - 1)) {
    if ((byte & 0xc0) != 0x80) return std::nullopt;
    code = code << 6 | (byte & 0x3f);
  }
  constexpr std::array<uint32_t, 5> kLeastCode = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kLeastCode[bytes] || code > 0x10ffff || surrogate) return std::nullopt;
  return Character{code, bytes};
}

bool IsControl(uint32_t code) { return code < 0x20 || (code >= 0x7f && code <= 0x9f); }

bool BreaksOrReordersLine(uint32_t code) {
  return (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::optional<Character> next = DecodeFirst(text);
    if (!next) {
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<uint8_t>(text.front()));
    } else if (next->code == '\n') {
      result += "\\n";
    } else if (next->code == '\t') {
      result += "\\t";
    } else if (IsControl(next->code)) {
      absl::StrAppendFormat(&result, "\\x%02x", next->code);
    } else if (BreaksOrReordersLine(next->code)) {
      absl::StrAppendFormat(&result, "\\u%04x", next->code);
    } else {
      result += text.substr(0, next->bytes);
    }
    text.remove_prefix(next ? next->bytes : 1);
  }
  return result;
}

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const std::optional<Character> next = DecodeFirst(text);
    if (!next) return false;
    text.remove_prefix(next->bytes);
  }
  return true;
}

}  // namespace dsv
