// Helpers with which each model family reads the names and shapes of a file's tensors.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "models/family.h"

namespace dsv {

using Renames = std::initializer_list<std::pair<std::string_view, std::string_view>>;

// Applies each (from, to) replacement to `name`, in turn. A `from` that starts with "^" matches
// only at the start of the name.
std::string Renamed(std::string name, Renames renames);

// Returns one dimension of a tensor. Throws JsonError if it is missing or implausibly large.
int64_t SizeOf(const TensorShapes& shapes, const std::string& name, size_t axis);

// Counts the tensors called `prefix` N `suffix`, for N from 0 up to the first that is missing.
int64_t CountBlocks(const TensorShapes& shapes, const std::string& prefix,
                    const std::string& suffix);

}  // namespace dsv
