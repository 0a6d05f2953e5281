#include "worker/daemon/ranks/program_launch.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/system/files.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::daemon {
namespace {

namespace fs = std::filesystem;
using Variables = std::map<std::string, std::string>;

// A program inherits only these, which locate software and tune devices. Any other variable of the
// daemon may hold a credential.
constexpr std::array kInheritedNames = {
    "PATH",           "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "HOME",
    "USER",           "LOGNAME",         "LANG",       "TZ",          "TMPDIR",       "HF_HOME",
    "HF_HUB_OFFLINE", "HF_HUB_CACHE"};
constexpr std::array kInheritedPrefixes = {"LC_", "CUDA_", "NCCL_",  "GLOO_",    "UCX_",
                                           "FI_", "OMP_",  "TORCH_", "PYTORCH_", "TRITON_"};
constexpr std::array kSecretWords = {"TOKEN", "KEY", "SECRET", "PASSWORD"};

bool IsInherited(const std::string& name) {
  const auto begins = [&](const char* prefix) { return name.starts_with(prefix); };
  const auto occurs = [&](const char* word) { return absl::StrContains(name, word); };
  return std::ranges::count(kInheritedNames, name) > 0 ||
         (std::ranges::any_of(kInheritedPrefixes, begins) &&
          std::ranges::none_of(kSecretWords, occurs));
}

Variables InheritedVariables(const ProgramOptions& options) {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::pair<std::string, std::string> variable = absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    if (IsInherited(variable.first) || std::ranges::count(options.variables, variable.first) > 0) {
      variables.insert(std::move(variable));
    }
  }
  return variables;
}

Variables TorchrunVariables(const v1::RankAssignment& assignment) {
  const v1::LocalRanks& local = assignment.local();
  const auto text = [](int number) { return absl::StrCat(number); };
  return {{"RANK", text(assignment.rank())},
          {"WORLD_SIZE", text(assignment.ranks())},
          {"LOCAL_RANK", text(local.rank())},
          {"LOCAL_WORLD_SIZE", text(local.slots_size())},
          {"GROUP_RANK", text(local.worker())},
          {"GROUP_WORLD_SIZE", text(local.workers())},
          {"ROLE_NAME", "default"},
          {"ROLE_RANK", text(assignment.rank())},
          {"ROLE_WORLD_SIZE", text(assignment.ranks())},
          {"MASTER_ADDR", assignment.store_host()},
          {"MASTER_PORT", text(assignment.store_port())},
          {"TORCHELASTIC_RUN_ID", assignment.job_id()},
          {"TORCHELASTIC_RESTART_COUNT", text(assignment.attempt() - 1)},
          {"TORCHELASTIC_MAX_RESTARTS", text(assignment.spec().scheduling().max_restarts())},
          {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
}

// Makes `python` resolve to DSV's own installation, which has PyTorch and `dsv`.
void UseOwnPython(Variables& variables) {
  const fs::path programs = PrivateFolder() / "venv" / "bin";
  if (access((programs / "python").c_str(), X_OK) != 0) return;
  const auto prepend = [&](const char* name, const fs::path& folder) {
    std::string& list = variables[name];
    list = absl::StrCat(folder.string(), list.empty() ? "" : ":", list);
  };
  prepend("PATH", programs);
  prepend("PYTHONPATH", PrivateFolder() / "python");
}

// Makes the program's user the owner of a file or folder. The group is kept, and new files inside
// inherit it, so that the coordinator can still remove checkpoints.
absl::Status Grant(const fs::path& path, int flags, mode_t mode, const Account& account) {
  DSV_ASSIGN_OR_RETURN(const UniqueFd entry, OpenFile(path, flags | O_NOFOLLOW));
  if (fchown(entry.get(), account.user, -1) == 0 && fchmod(entry.get(), mode) == 0) {
    return absl::OkStatus();
  }
  return FileError(absl::StrCat("let the user ", account.name, " write in"), path);
}

// The coordinator keeps ownership of the attempt's folder, since it writes its own files there.
absl::Status PrepareFolders(const fs::path& attempt, const fs::path& output,
                            const std::optional<Account>& account) {
  DSV_RETURN_IF_ERROR(CreateFolder(output));
  if (!account) return absl::OkStatus();
  for (const fs::path& folder : {output, attempt / "checkpoints", attempt / "samples"}) {
    DSV_RETURN_IF_ERROR(CreateFolder(folder));
    DSV_RETURN_IF_ERROR(Grant(folder, O_RDONLY | O_DIRECTORY, 02775, *account));
  }
  return Grant(attempt / "steps.binpb", O_RDONLY | O_CREAT, 0664, *account);
}

}  // namespace

absl::StatusOr<std::optional<Account>> ChooseProgramAccount(const std::string& name) {
  if (name.empty())
    return ChooseProgramAccount(geteuid() == 0 ? "nobody" : absl::StrCat(geteuid()));
  uid_t number = 0;
  const bool numeric = absl::SimpleAtoi(name, &number);
  Account account{name, number, number};
  if (const passwd* const entry = numeric ? getpwuid(number) : getpwnam(name.c_str())) {
    account = {entry->pw_name, entry->pw_uid, entry->pw_gid, entry->pw_dir};
  } else if (!numeric) {
    return Invalid("--program-user is '", name,
                   "'; allowed: the name or number of a user of this machine");
  }
  if (account.user == geteuid()) return std::nullopt;
  if (geteuid() != 0) {
    return Invalid("--program-user is '", name,
                   "', but only a worker that runs as root can change users");
  }
  if (struct stat home{}; stat(account.home.c_str(), &home) != 0 || home.st_uid != account.user) {
    account.home.clear();
  }
  return account;
}

absl::StatusOr<SpawnOptions> ProgramCommand(
    const ProgramOptions& options, const v1::RankAssignment& assignment,
    const std::map<std::string, std::optional<std::string>>& device_variables) {
  if (!options.allowed) {
    return absl::PermissionDeniedError("its worker was not started with --allow-programs");
  }
  const v1::ProgramSpec& spec = assignment.spec().program();
  const fs::path output = fs::path(assignment.spec().output()) / "files";
  DSV_RETURN_IF_ERROR(PrepareFolders(assignment.attempt_folder(), output, options.account));

  GuardedProgram program{.command = {spec.command().begin(), spec.command().end()},
                         .folder = spec.folder(),
                         .environment = InheritedVariables(options),
                         .account = options.account};
  Variables& variables = program.environment;
  variables.insert({{"PATH", "/usr/local/bin:/usr/bin:/bin"},
                    {"PYTHONUNBUFFERED", "1"},
                    {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"}});
  for (const auto& [name, value] : device_variables) {
    if (value) variables[name] = *value;
  }
  if (const std::optional<Account>& account = options.account) {
    variables["USER"] = variables["LOGNAME"] = account->name;
    variables["HOME"] = account->home.empty() ? output.string() : account->home;
  }
  bool chose_python = variables.contains("VIRTUAL_ENV") || variables.contains("CONDA_PREFIX") ||
                      spec.command(0).find("/python") != std::string::npos;
  for (const std::string& entry : spec.environment()) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    chose_python |= variable.first == "PATH";
    // A job must not be able to select other jobs' GPUs.
    if (variable.first != "CUDA_VISIBLE_DEVICES") variables[variable.first] = variable.second;
  }
  if (!chose_python) UseOwnPython(variables);
  for (const auto& [name, value] : TorchrunVariables(assignment)) variables[name] = value;
  variables["DSV_OUTPUT"] = output.string();
  return GuardCommand(program);
}

absl::StatusOr<SpawnOptions> RecipeCommand(
    const v1::RankAssignment& assignment,
    const std::map<std::string, std::optional<std::string>>& device_variables) {
  DSV_ASSIGN_OR_RETURN(SpawnOptions command, PythonCommand("dsv.recipes", {"rank"}));
  command.environment.insert(device_variables.begin(), device_variables.end());
  for (const auto& [name, value] : TorchrunVariables(assignment)) command.environment[name] = value;
  command.environment["PYTHONUNBUFFERED"] = "1";
  return command;
}

}  // namespace dsv::daemon
