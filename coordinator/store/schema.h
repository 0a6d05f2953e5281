#pragma once

#include "absl/status/status.h"
#include "coordinator/store/database.h"

namespace dsv::coordinator {

// Both functions migrate an empty or older database to this release's schema, atomically for each
// version. They leave a newer schema or another program's file alone, with FAILED_PRECONDITION.
absl::Status MigrateSqlite(Database& database);
absl::Status MigratePostgres(Database& database);

}  // namespace dsv::coordinator
