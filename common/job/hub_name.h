// Names of models on the Hugging Face hub, and the folders in which its client caches them.

#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace dsv {

// Whether `text` has the form OWNER/NAME or OWNER/NAME@REVISION.
bool HasFormOfHubName(const std::string& text);

// Whether `text` has that form and is not a local path. It is a path if `base` has a folder OWNER.
bool IsHubName(const std::string& text, const std::filesystem::path& base);

// One commit of a model.
struct HubSnapshot {
  std::string name;  // OWNER/NAME.
  std::string commit;
};

// Recognises a cached folder, whose path ends in models--OWNER--NAME/snapshots/COMMIT.
std::optional<HubSnapshot> SnapshotAt(const std::filesystem::path& folder);

}  // namespace dsv
