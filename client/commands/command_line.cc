#include "client/commands/command_line.h"

#include <absl/strings/str_join.h>

#include <CLI/CLI.hpp>

#include "client/console.h"
#include "common/job/job_key.h"
#include "common/job/nearest_name.h"
#include "common/system/version.h"

namespace dsv::client {
namespace {

constexpr char kDescription[] =
    "Trains video diffusion transformers with dynamic sparse attention.\n";

constexpr char kFooter[] = R"(Examples:
  dsv train ./clips --out run/        everything in one command, on this machine
  dsv up                              a cluster that stays; then, in another terminal:
  dsv submit job.yaml --watch
  dsv train --help                    a command's options and examples

Exit codes: 0 success, 1 the job or the work failed, 2 a wrong call, 3 the coordinator
cannot be reached, 4 access refused, 130 interrupted.)";

template <typename Value>
CLI::Option* Bind(CLI::App& app, const Parameter& parameter, Value& value) {
  if constexpr (std::is_same_v<Value, bool>) {
    return app.add_flag(parameter.name, value, parameter.help);
  } else {
    CLI::Option* option = app.add_option(parameter.name, value, parameter.help);
    option->type_name(parameter.value_name);
    if constexpr (std::is_same_v<Value, std::vector<std::string>>) {
      if (!option->get_positional()) option->allow_extra_args(false);
    } else {
      option->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
      if (!parameter.required && value != Value()) option->capture_default_str();
    }
    return option;
  }
}

void AddSubcommand(CLI::App& app, const Usage& usage) {
  CLI::App& subcommand = *app.add_subcommand(usage.name, usage.summary);
  subcommand.group("Commands");
  subcommand.footer("Examples:\n  " + absl::StrJoin(usage.examples, "\n  ") +
                    (usage.notes.empty() ? "" : "\n\n" + usage.notes));
  for (const Parameter& parameter : usage.parameters) {
    std::visit([&](auto* value) { return Bind(subcommand, parameter, *value); }, parameter.target)
        ->required(parameter.required)
        ->envname(parameter.environment_variable);
  }
}

absl::Status UnknownCommand(const std::string& typed, const std::vector<std::string>& names) {
  const std::optional<std::string> nearest = NearestName(typed, names);
  return absl::InvalidArgumentError("unknown command " + QuoteValue(typed) +
                                    (nearest ? " (did you mean " + *nearest + "?)" : "") +
                                    "; allowed: " + absl::StrJoin(names, ", "));
}

absl::Status ParseAndRun(const std::vector<std::unique_ptr<Command>>& commands,
                         const std::vector<std::string>& arguments) {
  CLI::App app(kDescription, "dsv");
  app.set_help_flag("-h,--help", "Print this help");
  app.set_version_flag("--version", "dsv " + std::string(Version()), "Print the release");
  app.footer(kFooter)->require_subcommand(0, 1);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");

  const std::string first = arguments.empty() ? "" : arguments.front();
  std::vector<std::string> names;
  Command* chosen = nullptr;
  for (const std::unique_ptr<Command>& command : commands) {
    const Usage usage = command->Describe();
    AddSubcommand(app, usage);
    names.push_back(usage.name);
    if (usage.name != first) continue;
    chosen = command.get();
    if (usage.raw_arguments != nullptr) {
      usage.raw_arguments->assign(arguments.begin() + 1, arguments.end());
      return chosen->Run();
    }
  }
  if (first == "help") {
    return ParseAndRun(commands, {arguments.size() > 1 ? arguments[1] : "--help", "--help"});
  }
  if (chosen == nullptr && !first.empty() && !first.starts_with('-')) {
    return UnknownCommand(first, names);
  }

  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return absl::OkStatus();
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(std::string(error.what()) + "; see `dsv " +
                                      (chosen != nullptr ? first + " " : "") + "--help`");
  }
  if (chosen != nullptr) return chosen->Run();
  std::cerr << app.help();
  return absl::InvalidArgumentError("");
}

}  // namespace

ExitCode ExitCodeFor(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return ExitCode::kSuccess;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kNotFound:
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kOutOfRange:
      return ExitCode::kWrongCall;
    case absl::StatusCode::kUnavailable:
      return ExitCode::kUnreachable;
    case absl::StatusCode::kUnauthenticated:
    case absl::StatusCode::kPermissionDenied:
      return ExitCode::kAccessRefused;
    case absl::StatusCode::kCancelled:
      return ExitCode::kInterrupted;
    default:
      return ExitCode::kFailure;
  }
}

ExitCode RunCommandLine(const std::vector<std::unique_ptr<Command>>& commands,
                        const std::vector<std::string>& arguments) {
  const absl::Status status = ParseAndRun(commands, arguments);
  if (!status.message().empty()) {
    PrintNotice((absl::IsCancelled(status) ? "" : "error: ") + std::string(status.message()));
  }
  if (status.ok() && OutputFailed()) return ExitCode::kFailure;
  return ExitCodeFor(status);
}

}  // namespace dsv::client
