// A run remembers its settings: a key that a later job leaves out keeps the run's value.

#pragma once

#include <string>
#include <vector>

#include "dsv/v1/job_spec.pb.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv {

// Returns `asked`, with each key that it omits taken from `run`. A key of `run` is dropped if it
// conflicts with a change in `asked`: for example, setting `steps` drops `epochs`. The keys that
// control resuming are never inherited.
v1::JobSpec InheritSettings(v1::JobSpec run, v1::JobSpec asked);

// If `asked` names the same Hugging Face model as `run`, pins it to the commit that `run` used.
void PinHubModel(const v1::JobSpec& run, v1::JobSpec& asked);

// Returns the keys whose values differ, sorted by name. Keys that are never inherited are omitted.
std::vector<v1::SettingChange> ChangedSettings(const v1::JobSpec& before, const v1::JobSpec& now);

// Whether `list`, a space-separated list of keys and sections, includes `key` or its section.
bool ListsKey(std::string_view list, const std::string& key);

// As in "steps: 100 -> 120".
std::string DescribeChange(const v1::SettingChange& change);

}  // namespace dsv
