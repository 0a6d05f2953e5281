#include "common/job/nearest_name.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace dsv {
namespace {

size_t EditDistance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

std::string LastPart(const std::string& name) { return name.substr(name.rfind('.') + 1); }

}  // namespace

std::optional<std::string> NearestName(const std::string& typed,
                                       const std::vector<std::string>& names) {
  constexpr size_t kLongestCompared = 100;
  const std::string whole = absl::AsciiStrToLower(typed.substr(0, kLongestCompared));
  const std::string last = LastPart(whole);
  const size_t tolerance = std::max<size_t>(std::min<size_t>(2, last.size() / 2), last.size() / 3);
  std::optional<std::string> nearest;
  std::pair<size_t, size_t> least(tolerance + 1, 0);
  for (const std::string& name : names) {
    const size_t whole_distance = EditDistance(whole, name);
    const std::pair distance(std::min(whole_distance, EditDistance(last, LastPart(name))),
                             whole_distance);
    if (distance < least) {
      least = distance;
      nearest = name;
    }
  }
  return nearest;
}

}  // namespace dsv
