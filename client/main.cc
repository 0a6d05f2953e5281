// dsv: parses the command line, and runs the command that it names.

#include <absl/strings/str_join.h>

#include <CLI/CLI.hpp>

#include "client/commands/command.h"
#include "client/console.h"
#include "common/job/job_key.h"
#include "common/job/nearest_name.h"
#include "common/system/status_macros.h"
#include "common/system/version.h"

namespace dsv::client {
namespace {

constexpr char kDescription[] =
    "Trains video diffusion transformers with dynamic sparse attention.\n";

constexpr char kFooter[] = R"(Examples:
  dsv train ./clips --out run/        everything in one command, on this machine
  dsv up                              start a cluster; then, in another terminal:
  dsv submit job.yaml --watch
  dsv train --help                    a command's options and examples

Exit codes: 0 success, 1 the job or the work failed, 2 wrong usage, 3 the coordinator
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

void AddParameters(CLI::App& app, const Command& command) {
  for (const Parameter& parameter : command.parameters) {
    std::visit([&](auto* value) { return Bind(app, parameter, *value); }, parameter.target)
        ->required(parameter.required)
        ->envname(parameter.environment_variable);
  }
}

// Returns the commands in the order in which --help lists them.
std::vector<Command> AllCommands() {
  std::vector commands = {TrainCommand()};
  for (const std::vector<Command>& more : {HelperCommands(),
                                           {DashboardCommand(), UpCommand()},
                                           ClusterCommands(),
                                           {PlanCommand(), DoctorCommand()}}) {
    commands.insert(commands.end(), more.begin(), more.end());
  }
  return commands;
}

// Parses the command's declared parameters, and passes the remaining arguments on unparsed.
absl::Status RunWithOtherArguments(const Command& command,
                                   const std::vector<std::string>& arguments) {
  CLI::App app;
  app.allow_extras()->set_help_flag();
  AddParameters(app, command);
  app.parse(std::vector(arguments.rbegin(), arguments.rend() - 1));
  *command.other_arguments = app.remaining();
  return command.run();
}

absl::Status UnknownCommand(const std::string& typed, const std::vector<std::string>& names) {
  const std::optional<std::string> nearest = NearestName(typed, names);
  return Invalid("unknown command " + QuoteValue(typed) +
                 (nearest ? " (did you mean " + *nearest + "?)" : "") +
                 "; allowed: " + absl::StrJoin(names, ", "));
}

absl::Status ParseAndRun(const std::vector<std::string>& arguments) {
  const std::string first = arguments.empty() ? "" : arguments.front();
  if (first == "help")
    return ParseAndRun({arguments.size() > 1 ? arguments[1] : "--help", "--help"});

  CLI::App app(kDescription, "dsv");
  app.set_help_flag("-h,--help", "Print this help");
  app.set_version_flag("--version", "dsv " + std::string(Version()), "Print the release");
  app.footer(kFooter)->require_subcommand(0, 1);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  std::vector<std::string> names;
  std::optional<Command> chosen;
  for (const Command& command : AllCommands()) {
    CLI::App& subcommand = *app.add_subcommand(command.name, command.summary)->group("Commands");
    names.push_back(command.name);
    if (command.name != first) continue;
    // Add only the chosen command's parameters. Commands share variables, and CLI11 would set them
    // from the environment variables of every command.
    AddParameters(subcommand, chosen.emplace(command));
    subcommand.footer("Examples:\n  " + absl::StrJoin(command.examples, "\n  ") +
                      (command.notes.empty() ? "" : "\n\n" + command.notes));
  }
  if (!chosen && !first.empty() && !first.starts_with('-')) return UnknownCommand(first, names);

  try {
    if (chosen && chosen->other_arguments != nullptr)
      return RunWithOtherArguments(*chosen, arguments);
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return absl::OkStatus();
  } catch (const CLI::ParseError& error) {
    return Invalid(error.what(), "; see `dsv ", chosen ? first + " " : "", "--help`");
  }
  if (chosen) return chosen->run();
  std::cerr << app.help();
  return Invalid("");
}

// The footer of --help says what each code means.
int ExitCodeFor(const absl::Status& status) {
  if (status.ok()) return OutputFailed() ? 1 : 0;
  if (absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
      absl::IsAlreadyExists(status) || absl::IsFailedPrecondition(status) ||
      absl::IsOutOfRange(status)) {
    return 2;
  }
  if (absl::IsUnavailable(status)) return 3;
  if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)) return 4;
  return absl::IsCancelled(status) ? 130 : 1;
}

}  // namespace
}  // namespace dsv::client

int main(int argc, char** argv) {
  const absl::Status status = dsv::client::ParseAndRun({argv + 1, argv + argc});
  if (!status.message().empty()) {
    dsv::client::PrintNotice((absl::IsCancelled(status) ? "" : "error: ") +
                             std::string(status.message()));
  }
  return dsv::client::ExitCodeFor(status);
}
