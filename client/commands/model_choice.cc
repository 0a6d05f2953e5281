#include "client/commands/model_choice.h"

#include <absl/strings/ascii.h>

#include "client/local/hardware.h"
#include "common/job/hub_name.h"
#include "common/job/job_settings.h"
#include "common/job/recipe.h"
#include "common/run/stored_settings.h"
#include "common/system/files.h"
#include "common/system/install_paths.h"
#include "common/system/status_macros.h"

namespace dsv::client {

absl::Status SettleModel(v1::JobSpec& spec) {
  if (const std::string& start = spec.checkpoint().resume_from(); !start.empty()) {
    if (const auto resumed = ReadStoredSettings(start)) PinHubModel(resumed->job(), spec);
  }
  std::string name = spec.model().pretrained();
  const std::optional<HubSnapshot> snapshot = SnapshotAt(name);
  if (snapshot && !PathExists(name)) name = snapshot->name + "@" + snapshot->commit;
  if (HasFormOfHubName(name)) {
    DSV_ASSIGN_OR_RETURN(const SpawnOptions fetch, PythonCommand("dsv.fetch_model", {name}));
    DSV_ASSIGN_OR_RETURN(const std::string folder, CaptureOutput(fetch, /*is_helper=*/true));
    spec.mutable_model()->set_pretrained(std::string(absl::StripAsciiWhitespace(folder)));
  }
  ChooseRecipe(spec);
  return absl::OkStatus();
}

bool NamesModel(const v1::JobSpec& spec) {
  v1::ModelSpec model = spec.model();
  model.clear_experts();
  model.clear_expert_boundary();
  model.clear_pretrained_low_noise();
  return model.ByteSizeLong() > 0;
}

}  // namespace dsv::client
