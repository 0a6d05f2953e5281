#include "common/system/install_paths.h"

#include <absl/strings/str_cat.h>
#include <unistd.h>

namespace dsv {
namespace {

namespace fs = std::filesystem;

const fs::path& Prefix() {
  static const fs::path prefix = [] {
    std::error_code ignored;
    return fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  }();
  return prefix;
}

bool IsExecutable(const fs::path& path) { return access(path.c_str(), X_OK) == 0; }

}  // namespace

fs::path PrivateFolder() { return Prefix() / "lib" / "dsv"; }

absl::StatusOr<fs::path> FindProgram(const std::string& name) {
  fs::path program = Prefix() / "bin" / name;
  if (IsExecutable(program)) return program;
  return absl::NotFoundError(absl::StrCat(program.string(), " is missing; build or install it"));
}

absl::StatusOr<SpawnOptions> PythonCommand(const std::string& module,
                                           const std::vector<std::string>& arguments) {
  const fs::path python = PrivateFolder() / "venv" / "bin" / "python";
  if (!IsExecutable(python)) {
    return absl::NotFoundError(absl::StrCat(module, " needs the Python environment, but ",
                                            python.string(), " is missing"));
  }
  // -P stops Python from importing a stray file, such as numpy.py, from the working directory.
  SpawnOptions command{.argv = {python.string(), "-P", "-m", module},
                       .environment = {{"PYTHONPATH", (PrivateFolder() / "python").string()}}};
  command.argv.insert(command.argv.end(), arguments.begin(), arguments.end());
  return command;
}

}  // namespace dsv
