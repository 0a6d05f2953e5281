// A run remembers its settings: a key that a later job leaves out keeps the run's value.

#pragma once

#include <string>
#include <vector>

#include "dsv/v1/job_spec.pb.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv {

// Returns `asked`, with each key that it leaves out taken from `run`. A stored key is dropped if it
// made sense only beside a value that `asked` changes, as `epochs` is when `steps` is named. The
// keys that say where to resume and what to permit in doing so are never taken.
v1::JobSpec InheritSettings(v1::JobSpec run, v1::JobSpec asked);

// If `asked` names a hub model that `run` was started on, this points it at the same commit.
void PinHubModel(const v1::JobSpec& run, v1::JobSpec& asked);

// The keys whose values differ, in alphabetical order. Those that are never inherited are left out.
std::vector<v1::SettingChange> ChangedSettings(const v1::JobSpec& before, const v1::JobSpec& now);

// Whether `list`, which holds keys and whole sections with spaces between them, includes `key`.
bool ListsKey(std::string_view list, const std::string& key);

// As in "steps: 100 -> 120".
std::string DescribeChange(const v1::SettingChange& change);

}  // namespace dsv
