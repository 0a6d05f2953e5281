// The dashboard: a page built into the program, and the read-only JSON routes that it polls.

#pragma once

#include <filesystem>
#include <vector>

#include "coordinator/dashboard/source.h"

namespace httplib {
class Server;
}

namespace dsv::dashboard {

// Adds /, /assets/ and /api/ to `server`, which decides who may read them. `source` must outlive
// it.
void Mount(httplib::Server& server, Source& source);

// Adds the same routes for the page that compares the folders of `runs`, which needs no cluster.
void MountRuns(httplib::Server& server, const std::vector<std::filesystem::path>& runs);

}  // namespace dsv::dashboard
