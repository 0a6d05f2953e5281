#include "common/job/program.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>

#include "common/job/job_key.h"
#include "common/job/job_settings.h"
#include "common/job/job_spec.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

// The keys and sections that apply to a program.
constexpr char kProgramKeys[] = "name output steps program parallel.ranks checkpoint scheduling";

bool IsAssignment(const std::string& text) {
  const size_t equals = text.find('=');
  const auto in_name = [](char letter) { return absl::ascii_isalnum(letter) || letter == '_'; };
  return equals != 0 && equals != std::string::npos &&
         std::ranges::all_of(text.substr(0, equals), in_name);
}

}  // namespace

absl::Status CheckProgram(const v1::JobSpec& spec) {
  const v1::ProgramSpec& program = spec.program();
  if (!IsProgram(spec)) {
    if (program.ByteSizeLong() == 0) return absl::OkStatus();
    return Invalid("program.command is missing; allowed: a list such as [python, train.py]");
  }
  const std::string& first = program.command(0);
  if (first.empty() || (program.command_size() == 1 && absl::StrContains(first, ' '))) {
    return Invalid("program.command is ", QuoteValue(first),
                   "; allowed: a list of words, such as [python, train.py] or [sh, -c, 'a && b']");
  }
  if (first == "torchrun" || first.ends_with("/torchrun")) {
    return Invalid(
        "program.command starts with torchrun, but DSV starts each rank itself; "
        "allowed: [python, SCRIPT, ...], with the number of ranks in parallel.ranks");
  }
  if (program.folder().empty()) {
    return Invalid("program.folder is missing; allowed: the absolute path of a folder");
  }
  // The error does not show the entry, since its value may be a secret.
  if (!std::ranges::all_of(program.environment(), IsAssignment)) {
    return Invalid(
        "program.environment has an entry that is not NAME=VALUE; allowed in a name: "
        "letters, digits and '_'");
  }
  const int ranks = spec.parallel().ranks();
  if (const int least = spec.scheduling().min_ranks(); least > 0 && ranks % least != 0) {
    return Invalid("scheduling.min_ranks is ", least,
                   "; allowed for a program: a divisor of parallel.ranks, which is ", ranks);
  }
  v1::JobSpec defaults;
  FillJobDefaults(defaults);
  for (const v1::SettingChange& change : ChangedSettings(defaults, spec)) {
    if (ListsKey(kProgramKeys, change.key())) continue;
    return Invalid(
        change.key(),
        " is a key of DSV's trainer, which a program would ignore; allowed: name, "
        "output, steps, parallel.ranks, and the keys under program, checkpoint and scheduling");
  }
  return absl::OkStatus();
}

}  // namespace dsv
