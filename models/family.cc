#include "models/family.h"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "absl/strings/str_join.h"
#include "common/system/status_macros.h"

namespace dsv {

const std::vector<const Family*>& Families() {
  static const std::vector<const Family*> families = {&WanFamily(), &HunyuanVideoFamily()};
  return families;
}

const Family* FindFamily(std::string_view name) {
  const auto found = std::ranges::find(Families(), name, &Family::name);
  return found == Families().end() ? nullptr : *found;
}

const Family& FamilyOf(const ModelShape& shape) {
  const Family* family = FindFamily(shape.family);
  if (family == nullptr) throw std::logic_error("there is no family called " + shape.family);
  return *family;
}

int64_t CountParameters(const ModelShape& shape) {
  const ModelProfile profile = FamilyOf(shape).Profile(shape);
  return profile.other_parameters + shape.blocks * profile.block_parameters;
}

absl::StatusOr<std::vector<BlockLayer>> ChooseLayers(const ModelShape& shape,
                                                     const std::vector<std::string>& choices) {
  const std::vector<BlockLayer> all = FamilyOf(shape).Layers(shape);
  const auto names = [](const std::string& choice, const BlockLayer& layer) {
    return choice == layer.group || ("." + layer.name).ends_with("." + choice);
  };
  for (const std::string& choice : choices) {
    if (std::ranges::any_of(all, [&](const BlockLayer& layer) { return names(choice, layer); })) {
      continue;
    }
    std::set<std::string> groups;
    std::vector<std::string> layers;
    for (const BlockLayer& layer : all) {
      groups.insert(layer.group);
      layers.push_back(layer.name);
    }
    return Invalid("lora.layers holds ", choice, "; allowed for this model: the groups ",
                   absl::StrJoin(groups, ", "), "; the layers ", absl::StrJoin(layers, ", "));
  }
  const auto is_chosen = [&](const BlockLayer& layer) {
    return choices.empty() ||
           std::ranges::any_of(choices, [&](const auto& choice) { return names(choice, layer); });
  };
  std::vector<BlockLayer> chosen;
  std::ranges::copy_if(all, std::back_inserter(chosen), is_chosen);
  for (const BlockLayer& layer : all) {
    if (layer.inseparable && !is_chosen(layer) &&
        std::ranges::count(chosen, layer.group, &BlockLayer::group) > 0) {
      return Invalid("lora.layers leaves out ", layer.name, ", but loaders need all of ",
                     layer.group, " or none");
    }
  }
  return chosen;
}

}  // namespace dsv
