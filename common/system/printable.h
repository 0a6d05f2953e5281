#pragma once

#include <string>
#include <string_view>

namespace dsv {

// `text` as one line that cannot steer a terminal. Control characters, overrides of the writing
// direction and bytes that are not UTF-8 become escapes such as \x1b; all else is kept.
std::string Printable(std::string_view text);

// Whether `text` is well-formed UTF-8, as every string in a message must be.
bool IsUtf8(std::string_view text);

}  // namespace dsv
