#pragma once

#include <memory>

#include "client/commands/command.h"

namespace dsv::client {

// `dsv plan`: layouts, memory and step time for a simulated cluster.
std::unique_ptr<Command> MakePlanCommand();

}  // namespace dsv::client
