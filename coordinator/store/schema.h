#pragma once

#include "absl/status/status.h"
#include "coordinator/store/database.h"

namespace dsv::coordinator {

// Both bring an empty or older database to this release's schema, one atomic step a version.
// FAILED_PRECONDITION, with nothing changed, for a newer schema or another program's file.
absl::Status MigrateSqlite(Database& database);
absl::Status MigratePostgres(Database& database);

}  // namespace dsv::coordinator
