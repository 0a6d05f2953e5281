#include "worker/engine/initial_weights.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <numbers>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/json_fields.h"
#include "common/log.h"
#include "models/wan/config.h"
#include "worker/io/errors.h"
#include "worker/io/random.h"
#include "worker/io/tensor_files.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;
using model::Parameter;

// Each run of this many elements has a generator of its own, so that a rank draws only its part,
// and on all its threads.
constexpr int64_t kRun = 1 << 16;

at::Tensor RandomWeights(uint64_t seed, const Parameter& parameter, int64_t begin, int64_t count) {
  const auto [mean, deviation] = parameter.initial;
  if (deviation == 0) return at::full({count}, mean, at::kFloat);
  const double low = mean - std::numbers::sqrt3 * deviation;
  const double high = mean + std::numbers::sqrt3 * deviation;
  for (const char letter : parameter.name) {
    seed = RandomBits(seed, Purpose::kWeights, letter);
  }
  const int64_t first = begin / kRun;
  const at::Tensor runs = at::empty({(begin + count - 1) / kRun - first + 1, kRun}, at::kFloat);
  at::parallel_for(0, runs.size(0), 1, [&](int64_t from, int64_t to) {
    for (int64_t run = from; run < to; ++run) {
      const uint64_t bits = RandomBits(seed, Purpose::kWeights, first + run);
      runs[run].copy_(UniformNoise(bits, kRun, low, high));
    }
  });
  return runs.flatten().narrow(0, begin - first * kRun, count);
}

std::vector<fs::path> PretrainedFiles(const fs::path& folder) {
  const fs::path whole = folder / "diffusion_pytorch_model.safetensors";
  const fs::path index = whole.string() + ".index.json";
  if (!fs::exists(index)) {
    if (fs::exists(whole)) return {whole};
    throw JobError(absl::StrCat("model.pretrained: ", folder.string(), " holds neither ",
                                whole.filename().string(), " nor ", index.filename().string(),
                                "; pickled weights (.bin, .pt) are never loaded"));
  }
  try {
    const nlohmann::json document = ReadJsonFile(index);
    const JsonField map = JsonField(document)["weight_map"];
    std::set<fs::path> files;
    for (const std::string& name : map.Keys()) files.insert(folder / map[name].RelativePath());
    return {files.begin(), files.end()};
  } catch (const JsonError& error) {
    throw JobError(absl::StrCat("model.pretrained: ", index.string(), ": ", error.what()));
  }
}

void CheckPretrained(const TensorFiles& files, const model::Parameters& parameters) {
  const std::vector<std::string> names = files.Names();
  std::set<std::string> unused(names.begin(), names.end());
  for (const Parameter& parameter : parameters) {
    if (parameter.kind == model::ParameterKind::kAdapter) continue;
    if (unused.erase(parameter.name) == 0) {
      throw JobError(absl::StrCat("model.pretrained lacks the tensor ", parameter.name));
    }
    if (const at::IntArrayRef shape = files.Shape(parameter.name); shape != parameter.shape) {
      throw JobError(c10::str("model.pretrained: ", parameter.name, " is ", shape,
                              ", but config.json implies ", at::IntArrayRef(parameter.shape)));
    }
  }
  if (!unused.empty()) {
    LogWarning("ignoring pretrained tensors that a Wan transformer has no use for",
               {{"count", unused.size()}, {"first", *unused.begin()}});
  }
}

}  // namespace

WeightSource InitialWeights(const v1::JobSpec& job, const model::Parameters& parameters) {
  std::shared_ptr<const TensorFiles> pretrained;
  if (const std::string& folder = job.model().pretrained(); !folder.empty()) {
    pretrained = std::make_shared<TensorFiles>(PretrainedFiles(TransformerFolder(folder)));
    CheckPretrained(*pretrained, parameters);
  }
  return [pretrained, seed = job.seed()](const Parameter& parameter, int64_t begin, int64_t count) {
    return pretrained && parameter.kind != model::ParameterKind::kAdapter
               ? pretrained->Read(parameter.name, begin, count)
               : RandomWeights(seed, parameter, begin, count);
  };
}

}  // namespace dsv::trainer
