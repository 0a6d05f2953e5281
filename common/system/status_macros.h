// Helpers for code that reports errors as an absl::Status.

#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

#include <utility>

namespace dsv {

// Refuses bad input, with an INVALID_ARGUMENT whose message is `parts` joined by absl::StrCat.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

}  // namespace dsv

// Returns from the enclosing function if `expression`, an absl::Status, is an error.
#define DSV_RETURN_IF_ERROR(expression)                               \
  do {                                                                \
    if (::absl::Status dsv_status = (expression); !dsv_status.ok()) { \
      return dsv_status;                                              \
    }                                                                 \
  } while (false)

// Moves the value of `expression`, an absl::StatusOr, into `target`, or returns its error:
//   DSV_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
#define DSV_ASSIGN_OR_RETURN(target, expression) \
  DSV_ASSIGN_OR_RETURN_VIA(DSV_JOIN_TOKENS(dsv_result_, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): `result` and `target` are declarations.
#define DSV_ASSIGN_OR_RETURN_VIA(result, target, expression) \
  auto result = (expression);                                \
  if (!result.ok()) return std::move(result).status();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define DSV_JOIN_TOKENS(left, right) DSV_JOIN_EXPANDED_TOKENS(left, right)
#define DSV_JOIN_EXPANDED_TOKENS(left, right) left##right
