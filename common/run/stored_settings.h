// The settings that a run's checkpoints record.

#pragma once

#include <filesystem>
#include <optional>

#include "dsv/v1/checkpoint.pb.h"

namespace dsv {

// Returns the JSON file with the settings of the job that wrote a checkpoint. A user's own training
// program owns its checkpoint folder, so in that case the file is beside the folder.
std::filesystem::path SettingsFileOf(const std::filesystem::path& checkpoint);

// Reads the state of a checkpoint, or of the newest readable checkpoint in a run's folder. Its
// `job` holds only what a later job may inherit. Returns nothing if no state can be read; the
// checks of `checkpoint.resume_from` then say why.
std::optional<v1::CheckpointState> ReadStoredSettings(const std::filesystem::path& start);

// Returns the `draw_offset` that lets `job` continue through the data from where `earlier` stopped.
int64_t DrawOffset(const v1::CheckpointState& earlier, const v1::JobSpec& job);

}  // namespace dsv
