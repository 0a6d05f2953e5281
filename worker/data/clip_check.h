#pragma once

#include "worker/io/safetensors.h"

namespace dsv::trainer {

// Throws JobError if a file from `dsv prepare` no longer holds the tensors that it is named after.
// It reads the whole file. A file that has another kind of name is not checked.
void CheckClipContent(const SafetensorsFile& file);

}  // namespace dsv::trainer
