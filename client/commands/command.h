// Declares the commands of dsv, and the structs that describe a command to the argument parser.

#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace dsv::client {

// An option ("--out") or a positional argument ("JOB"), and the variable that receives it. The
// initial value of a plain number or string variable is the default that --help shows.
struct Parameter {
  std::string name;
  std::variant<bool*, int64_t*, double*, std::string*, std::optional<int64_t>*,
               std::optional<double>*, std::vector<std::string>*>
      target;
  std::string value_name;  // The placeholder for the option's value in --help.
  std::string help;
  bool required = false;
  std::string environment_variable;  // Read when the option is absent.
};

// A process runs one command, so the variables that the parameters point at are static.
struct Command {
  std::string name;
  std::string summary;
  std::vector<Parameter> parameters;
  std::vector<std::string> examples;  // Whole command lines.
  // Runs the command after parsing, and prints the results on stdout. On an error, the caller
  // prints the message and derives the exit code from the status code.
  std::function<absl::Status()> run;
  std::string notes;  // The last paragraph of --help.
  // If this is set, it receives the arguments that are not among `parameters`, including --help.
  std::vector<std::string>* other_arguments = nullptr;
};

Command TrainCommand();
Command UpCommand();
Command DashboardCommand();
Command PlanCommand();
Command DoctorCommand();
// Returns `trial`, `prepare`, `sample` and `export`, which other programs carry out.
std::vector<Command> HelperCommands();
// Returns the commands that show or change a cluster's jobs and workers.
std::vector<Command> ClusterCommands();

}  // namespace dsv::client
