// The dashboard: a page built into the program, and the read-only JSON routes that it polls.

#pragma once

#include "coordinator/dashboard/source.h"

namespace httplib {
class Server;
}

namespace dsv::dashboard {

// Adds /, /assets/ and /api/ to `server`, which decides who may read them. `source` must outlive
// it.
void Mount(httplib::Server& server, Source& source);

}  // namespace dsv::dashboard
