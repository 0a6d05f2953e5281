#pragma once

#include "worker/io/safetensors.h"

namespace dsv::trainer {

// Throws JobError if the tensors in a file from `dsv prepare` do not match the digest in its name.
// This reads the whole file. A file that is not named by a digest is not checked.
void CheckClipContent(const SafetensorsFile& file);

}  // namespace dsv::trainer
