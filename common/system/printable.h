#pragma once

#include <string>
#include <string_view>

namespace dsv {

// Returns `text` as one line that is safe to print on a terminal. Control characters, bidirectional
// overrides and invalid UTF-8 become escapes such as \x1b.
std::string Printable(std::string_view text);

// Whether `text` is well-formed UTF-8, as every string in a protobuf message must be.
bool IsUtf8(std::string_view text);

}  // namespace dsv
