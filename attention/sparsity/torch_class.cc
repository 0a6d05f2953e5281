// The controller as torch.classes.dsv.Controller, for python/dsv/attention.py.

#include <ATen/ATen.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "attention/sparsity/calibration.h"
#include "attention/sparsity/controller.h"
#include "attention/sparsity/settings.h"

namespace dsv::sparsity {
namespace {

using Numbers = c10::Dict<std::string, double>;
using Names = c10::Dict<std::string, std::string>;
using Tensors = c10::Dict<std::string, at::Tensor>;

// The caller's modes must not reach state that outlives them.
struct PlainModes {
  c10::InferenceMode inference{false};
  at::NoGradGuard no_gradients;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

Options ToOptions(const Numbers& numbers, const Names& names, const at::Tensor& like) {
  Settings settings;
  for (const auto& entry : names) settings[entry.key()] = entry.value();
  for (const auto& entry : numbers) {
    std::array<char, 400> text{};
    std::to_chars(text.begin(), text.end(), entry.value(), std::chars_format::fixed);
    settings[entry.key()] = text.data();
  }
  settings["tail"] = numbers.at("tail") != 0 ? "true" : "false";
  const auto size = [&](const std::string& key) {
    settings.erase(key);
    return static_cast<int64_t>(numbers.at(key));
  };
  const int64_t steps = size("steps");
  const Options model = {.blocks = size("blocks"),
                         .heads = size("heads"),
                         .head_dim = size("head_dim"),
                         .device = like.device(),
                         .dtype = like.scalar_type(),
                         .max_tokens = size("max_tokens"),
                         .seed = static_cast<uint64_t>(size("seed"))};
  Options options = ApplySettings(model, settings, steps);
  if (!settings.contains("dense_above")) {
    options.dense_above =
        CachedCosts(options, CalibrationFolder()).BreakEvenDensity(options.max_tokens);
  }
  return options;
}

TokenGrid ToGrid(const std::vector<int64_t>& sizes) {
  TORCH_CHECK_VALUE(sizes.size() == 3 && std::ranges::min(sizes) > 0, "grid is ",
                    at::IntArrayRef(sizes), "; it must be positive frames, height and width");
  return {sizes[0], sizes[1], sizes[2]};
}

// controller.h has the contracts.
class ControllerClass : public torch::CustomClassHolder {
 public:
  // `like` gives the device and the type. Settings that are left out are chosen or measured.
  ControllerClass(const Numbers& numbers, const Names& names, const at::Tensor& like) {
    const PlainModes modes;
    controller_.emplace(ToOptions(numbers, names, like));
  }

  void BeginStep(int64_t step) { controller_->BeginStep(step); }
  bool Observing() const { return controller_->observing(); }

  void Observe(int64_t block, const at::Tensor& query, const at::Tensor& key,
               const std::vector<int64_t>& grid) {
    const PlainModes modes;
    controller_->Observe(block, 0, query, key, ToGrid(grid));
  }

  std::vector<at::Tensor> StepSums() const { return controller_->StepSums(); }

  // The predictor's loss, notes and warnings.
  std::tuple<std::optional<double>, std::vector<std::string>, std::vector<std::string>> EndStep() {
    const PlainModes modes;
    StepOutcome outcome = controller_->EndStep();
    return {outcome.predictor_loss, std::move(outcome.notes), std::move(outcome.warnings)};
  }

  std::vector<int64_t> KeyCounts(int64_t block, int64_t tokens) const {
    return controller_->KeyCounts(block, tokens);
  }

  // For the whole clip, and sparse heads from `first_head`.
  at::Tensor Select(int64_t block, int64_t first_head, const at::Tensor& query,
                    const at::Tensor& key, const std::vector<int64_t>& grid) const {
    const PlainModes modes;
    const HeadSet heads = HeadSet::Consecutive(block, first_head, query.size(1));
    return controller_->Select(heads, {query}, controller_->scorer().KeyFeatures(heads, key),
                               ToGrid(grid));
  }

  bool Sparse() const { return controller_->sparse(); }
  int64_t GroupSize() const { return controller_->group_size(); }
  double DenseAbove() const { return controller_->options().dense_above; }

  // Each head's sparsity, density and kept mass, block after block.
  std::vector<std::tuple<double, double, double>> Heads() const {
    std::vector<std::tuple<double, double, double>> heads;
    for (const HeadSummary& head : controller_->Summary()) {
      heads.emplace_back(head.sparsity, head.density, head.kept_mass);
    }
    return heads;
  }

  Tensors State() const {
    const PlainModes modes;
    Tensors state;
    for (const auto& [name, tensor] : controller_->State()) state.insert(name, tensor);
    return state;
  }

  void LoadState(const Tensors& tensors) {
    const PlainModes modes;
    NamedTensors state;
    for (const auto& entry : tensors) state[entry.key()] = entry.value();
    controller_->LoadState(state);
  }

 private:
  std::optional<Controller> controller_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.class_<ControllerClass>("Controller")
      .def(torch::init<Numbers, Names, at::Tensor>())
      .def_static("token_order",
                  [](const std::vector<int64_t>& grid) {
                    const PlainModes modes;
                    return TokenOrder(ToGrid(grid));
                  })
      .def("begin_step", &ControllerClass::BeginStep)
      .def("observing", &ControllerClass::Observing)
      .def("observe", &ControllerClass::Observe)
      .def("step_sums", &ControllerClass::StepSums)
      .def("end_step", &ControllerClass::EndStep)
      .def("key_counts", &ControllerClass::KeyCounts)
      .def("select", &ControllerClass::Select)
      .def("sparse", &ControllerClass::Sparse)
      .def("group_size", &ControllerClass::GroupSize)
      .def("dense_above", &ControllerClass::DenseAbove)
      .def("heads", &ControllerClass::Heads)
      .def("state", &ControllerClass::State)
      .def("load_state", &ControllerClass::LoadState);
}

}  // namespace dsv::sparsity
