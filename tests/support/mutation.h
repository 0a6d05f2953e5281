#pragma once

#include <iterator>
#include <random>
#include <string>
#include <string_view>

namespace dsv {

// Damages `text` in a few places, mostly in ways that leave it valid JSON, so that a fuzz test gets
// past the parser and reaches the checks behind it.
inline std::string Mutate(std::string text, std::mt19937& random) {
  constexpr std::string_view kValues[] = {"0",
                                          "-1",
                                          "1.5",
                                          "1e999",
                                          "9223372036854775807",
                                          "18446744073709551615",
                                          "4294967296",
                                          "null",
                                          "true",
                                          "[]",
                                          "{}",
                                          "[[0]]",
                                          "\"\"",
                                          "\"../x\""};
  for (unsigned edits = 1 + random() % 3; edits > 0 && !text.empty(); --edits) {
    const size_t at = random() % text.size();
    const size_t number = text.find_first_of("0123456789", at);
    const unsigned kind = random() % 8;
    if (kind == 0) {
      text[at] = static_cast<char>(random());
    } else if (kind == 1) {
      text.erase(at, random() % 16);
    } else if (kind == 2) {
      text.insert(at, text.substr(random() % text.size(), random() % 16));
    } else if (number != std::string::npos) {
      text.replace(number, text.find_first_not_of("0123456789", number) - number,
                   kValues[random() % std::size(kValues)]);
    }
  }
  return text;
}

}  // namespace dsv
