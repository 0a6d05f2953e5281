#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>
#include <vector>

#include "common/system/subprocess.h"

// The build folder and an installation have the same layout: PREFIX/bin holds the programs, and
// PREFIX/lib/dsv holds what they need. PREFIX is found from the running program's path.
namespace dsv {

// PREFIX/lib/dsv.
std::filesystem::path PrivateFolder();

// PREFIX/bin/`name`. NOT_FOUND if no program is there.
absl::StatusOr<std::filesystem::path> FindProgram(const std::string& name);

// The command that runs `python -m module arguments...` with the `dsv` package on its path.
// NOT_FOUND if there is no Python environment.
absl::StatusOr<SpawnOptions> PythonCommand(const std::string& module,
                                           const std::vector<std::string>& arguments);

}  // namespace dsv
