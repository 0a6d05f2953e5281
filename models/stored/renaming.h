// What the families' descriptions share for reading tensors' names and shapes.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "models/family.h"

namespace dsv {

using Renames = std::initializer_list<std::pair<std::string_view, std::string_view>>;

// Replaces each first text by its second, in turn. A first text that starts with "^" must be at
// the start of the name.
std::string Renamed(std::string name, Renames renames);

// One size of a tensor. Throws JsonError if it is missing, or beyond any real model's.
int64_t SizeOf(const TensorShapes& shapes, const std::string& name, size_t axis);

// How many numbers from 0 on give a tensor between `prefix` and `suffix`.
int64_t CountBlocks(const TensorShapes& shapes, const std::string& prefix,
                    const std::string& suffix);

}  // namespace dsv
