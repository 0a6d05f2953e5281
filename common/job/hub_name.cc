#include "common/job/hub_name.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <vector>

namespace dsv {
namespace {

bool IsWord(const std::string& text) {
  return !text.empty() && text[0] != '.' && text[0] != '-' &&
         std::ranges::all_of(text, [](char letter) {
           return absl::ascii_isalnum(letter) || letter == '_' || letter == '.' || letter == '-';
         });
}

}  // namespace

bool HasFormOfHubName(const std::string& text) {
  const std::vector<std::string> parts = absl::StrSplit(text, '/');
  if (parts.size() != 2 || !IsWord(parts[0]) || text.ends_with(".safetensors")) return false;
  const std::vector<std::string> name = absl::StrSplit(parts[1], absl::MaxSplits('@', 1));
  return std::ranges::all_of(name, IsWord);
}

bool IsHubName(const std::string& text, const std::filesystem::path& base) {
  std::error_code ignored;
  return HasFormOfHubName(text) &&
         !std::filesystem::exists(base / text.substr(0, text.find('/')), ignored);
}

std::optional<HubSnapshot> SnapshotAt(const std::filesystem::path& folder) {
  const std::filesystem::path snapshots = folder.parent_path();
  const std::string repository = snapshots.parent_path().filename();
  const std::vector<std::string> parts = absl::StrSplit(repository, "--");
  if (snapshots.filename() != "snapshots" || parts.size() != 3 || parts[0] != "models") {
    return std::nullopt;
  }
  return HubSnapshot{parts[1] + "/" + parts[2], folder.filename()};
}

}  // namespace dsv
