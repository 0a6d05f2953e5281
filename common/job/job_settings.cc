#include "common/job/job_settings.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <map>

#include "common/job/hub_name.h"
#include "common/job/job_key.h"
#include "common/job/job_spec.h"

namespace dsv {
namespace {

// The value of every key that is not a section, by its full name. An absent key's value is empty.
using Settings = std::map<std::string, std::string>;

constexpr std::array kNeverInherited = {"output", "checkpoint.resume_from",
                                        "checkpoint.inherit_settings",
                                        "checkpoint.allow_changed_inputs"};

// Maps a key to the keys that a resumed job does not inherit if it changes that key.
const std::map<std::string, std::vector<std::string>>& DependentKeys() {
  static const std::map<std::string, std::vector<std::string>> dependents = {
      {"steps", {"epochs"}},
      {"epochs", {"steps"}},
      {"data", {"datasets"}},
      {"datasets.data", {"data"}},
      {"model.preset", {"model.pretrained"}},
      {"model.pretrained", {"model.preset"}},
      // Setting one of these three keys also selects the matching `sparsity.rule`.
      {"sparsity.density", {"sparsity.rule", "sparsity.tolerance", "sparsity.gradient_cosine"}},
      {"sparsity.tolerance", {"sparsity.rule", "sparsity.density", "sparsity.gradient_cosine"}},
      {"sparsity.gradient_cosine", {"sparsity.rule", "sparsity.density", "sparsity.tolerance"}},
      {"sparsity.inference", {"sparsity.dense_finish_steps"}},
      {"training.timestep_sampling", {"training.logit_mean", "training.logit_std"}},
      {"parallel.ranks",
       {"parallel.data_parallel", "parallel.tensor_parallel", "parallel.weight_shards",
        "scheduling.min_ranks"}}};
  return dependents;
}

std::string SpellList(const std::vector<std::string>& items) {
  if (std::ranges::all_of(items, &std::string::empty)) return "";
  const auto add = [](std::string* text, const std::string& item) {
    text->append(item.empty() ? "absent" : item);
  };
  return absl::StrCat("[", absl::StrJoin(items, ", ", add), "]");
}

std::string Spell(const JobKey& key, const JobKey::Message& holder) {
  std::vector<std::string> values = key.Values(holder);
  for (std::string& value : values) {
    if (value.empty()) value = "''";
  }
  return key.is_list() ? SpellList(values) : absl::StrJoin(values, "");
}

void Collect(const std::vector<JobKey>& keys, const JobKey::Message& holder, Settings& settings) {
  for (const JobKey& key : keys) {
    if (!key.is_section()) {
      settings[key.name()] = Spell(key, holder);
    } else if (!key.is_list()) {
      Collect(key.Children(), *key.Sections(holder)[0], settings);
    } else {
      for (const JobKey& child : key.Children()) {
        std::vector<std::string> items;
        for (const JobKey::Message* item : key.Sections(holder)) {
          items.push_back(Spell(child, *item));
        }
        settings[child.name()] = SpellList(items);
      }
    }
  }
}

Settings SettingsOf(const v1::JobSpec& spec) {
  Settings settings;
  Collect(JobKey::TopLevel(), spec, settings);
  for (const char* key : kNeverInherited) settings.erase(key);
  return settings;
}

void Remove(const std::string& key, v1::JobSpec& spec) {
  // The datasets form one list, so removing any of their keys removes the whole list.
  SetJobKey(key.starts_with("datasets.") ? "datasets=" : key + "=", "", spec).IgnoreError();
}

}  // namespace

v1::JobSpec InheritSettings(v1::JobSpec run, v1::JobSpec asked) {
  PinHubModel(run, asked);
  if (asked.checkpoint().has_inherit_settings() && !asked.checkpoint().inherit_settings()) {
    return asked;
  }
  const Settings stored = SettingsOf(run);
  for (const char* key : kNeverInherited) Remove(key, run);
  for (const auto& [key, value] : SettingsOf(asked)) {
    if (value.empty()) continue;
    Remove(key, run);  // Merging would append to a list.
    const auto dependents = DependentKeys().find(key);
    if (value == stored.at(key) || dependents == DependentKeys().end()) continue;
    for (const std::string& dependent : dependents->second) Remove(dependent, run);
  }
  run.MergeFrom(asked);
  return run;
}

void PinHubModel(const v1::JobSpec& run, v1::JobSpec& asked) {
  const std::string& folder = run.model().pretrained();
  const std::optional<HubSnapshot> snapshot = SnapshotAt(folder);
  if (snapshot && asked.model().pretrained() == snapshot->name) {
    asked.mutable_model()->set_pretrained(folder);
  }
}

std::vector<v1::SettingChange> ChangedSettings(const v1::JobSpec& before, const v1::JobSpec& now) {
  const Settings earlier = SettingsOf(before);
  std::vector<v1::SettingChange> changes;
  for (const auto& [key, value] : SettingsOf(now)) {
    if (value == earlier.at(key)) continue;
    v1::SettingChange& change = changes.emplace_back();
    change.set_key(key);
    change.set_before(earlier.at(key));
    change.set_now(value);
  }
  return changes;
}

bool ListsKey(std::string_view list, const std::string& key) {
  const std::vector<std::string> names = absl::StrSplit(std::string(list), ' ');
  return std::ranges::any_of(
      names, [&](const std::string& name) { return key == name || key.starts_with(name + "."); });
}

std::string DescribeChange(const v1::SettingChange& change) {
  const auto spell = [](const std::string& value) { return value.empty() ? "absent" : value; };
  return absl::StrCat(change.key(), ": ", spell(change.before()), " -> ", spell(change.now()));
}

}  // namespace dsv
