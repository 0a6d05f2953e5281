#include "attention/layout/costs.h"

#include <algorithm>
#include <cmath>

namespace dsv::layout {

double Costs::HeadSeconds(int64_t tokens, std::optional<double> density) const {
  const auto count = static_cast<double>(tokens);
  if (!density) return count * count * dense_seconds_per_pair;
  return count * (count * (*density * sparse_seconds_per_pair + selection_seconds_per_pair) +
                  sparse_seconds_per_query);
}

double Costs::BreakEvenDensity(int64_t tokens) const {
  constexpr double kSteps = 64;
  const double spare = dense_seconds_per_pair - selection_seconds_per_pair -
                       sparse_seconds_per_query / static_cast<double>(tokens);
  return std::clamp(std::floor(spare / sparse_seconds_per_pair * kSteps), 0.0, kSteps - 1) / kSteps;
}

}  // namespace dsv::layout
