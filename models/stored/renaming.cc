#include "models/stored/renaming.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/data/json_fields.h"

namespace dsv {

std::string Renamed(std::string name, Renames renames) {
  for (const auto& [from, to] : renames) {
    if (!from.starts_with('^')) {
      absl::StrReplaceAll({{std::string(from), std::string(to)}}, &name);
    } else if (name.starts_with(from.substr(1))) {
      name.replace(0, from.size() - 1, to);
    }
  }
  return name;
}

int64_t SizeOf(const TensorShapes& shapes, const std::string& name, size_t axis) {
  constexpr int64_t kMaxSize = 1 << 18;
  const std::vector<int64_t> shape = shapes(name);
  if (shape.empty()) throw JsonError("it lacks the tensor " + name);
  if (axis >= shape.size() || shape[axis] < 1 || shape[axis] > kMaxSize) {
    throw JsonError(absl::StrCat(name, " is [", absl::StrJoin(shape, ", "),
                                 "], which no model of its family has"));
  }
  return shape[axis];
}

int64_t CountBlocks(const TensorShapes& shapes, const std::string& prefix,
                    const std::string& suffix) {
  int64_t count = 0;
  while (!shapes(absl::StrCat(prefix, count, suffix)).empty()) ++count;
  return count;
}

}  // namespace dsv
