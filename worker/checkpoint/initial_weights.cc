#include "worker/checkpoint/initial_weights.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <map>
#include <numbers>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "models/stored/stored_tensors.h"
#include "worker/io/errors.h"
#include "worker/io/random.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {
namespace {

using model::Parameter;

uint64_t BitsOfName(uint64_t seed, const Parameter& parameter) {
  for (const char letter : parameter.name) seed = RandomBits(seed, Purpose::kWeights, letter);
  return seed;
}

class PretrainedReader {
 public:
  PretrainedReader(const std::filesystem::path& path, const model::Model& model)
      : stored_(OrThrow(StoredTensors::Open(path))),
        files_(stored_.files().begin(), stored_.files().end()) {
    const std::vector<std::string> names = stored_.WeightNames();
    std::set<std::string> unused(names.begin(), names.end());
    for (const Parameter& parameter : model.parameters()) {
      if (parameter.kind == model::ParameterKind::kAdapter) continue;
      const auto match = stored_.Find(FamilyOf(model.shape()), parameter.name);
      if (!match) throw JobError(absl::StrCat(path.string(), " lacks the tensor ", parameter.name));
      Check(path, parameter, *match);
      unused.erase(match->name.name);
      matches_.emplace(parameter.name, *match);
    }
    if (unused.empty()) return;
    throw JobError(absl::StrCat(path.string(), " holds ", unused.size(), " tensors, such as ",
                                *unused.begin(), ", that ", model.shape().family,
                                " does not have; without them it would be another model"));
  }

  at::Tensor Read(const Parameter& parameter, int64_t begin, int64_t count) const {
    const StoredTensors::Match& match = matches_.at(parameter.name);
    const int64_t part_size = parameter.elements() / std::ssize(match.name.taken);
    std::vector<at::Tensor> runs;
    for (const int64_t end = begin + count; begin < end; begin += runs.back().numel()) {
      const int64_t within = begin % part_size;
      runs.push_back(ReadStored(match, match.name.taken[begin / part_size] * part_size + within,
                                std::min(end - begin, part_size - within)));
    }
    return runs.size() == 1 ? runs[0] : at::cat(runs);
  }

 private:
  void Check(const std::filesystem::path& path, const Parameter& parameter,
             const StoredTensors::Match& match) const {
    const std::string subject = absl::StrCat(path.string(), ": ", match.tensor->key, " is ");
    if (match.shape != parameter.shape) {
      throw JobError(c10::str(subject, at::IntArrayRef(match.shape),
                              ", but the model's other sizes imply ",
                              at::IntArrayRef(parameter.shape)));
    }
    if (!at::isFloatingType(files_[match.tensor->file].Find(match.tensor->key).dtype)) {
      throw JobError(subject + match.tensor->dtype + "; allowed: real numbers, in FP8 or better");
    }
    if (match.scale == nullptr) return;
    const int64_t scales = c10::multiply_integers(match.scale->shape);
    if (scales != 1 && scales != match.tensor->shape[0]) {
      throw JobError(
          c10::str(subject, "scaled by ", scales, " numbers; allowed: one, or one for each row"));
    }
  }

  at::Tensor ReadStored(const StoredTensors::Match& match, int64_t begin, int64_t count) const {
    at::Tensor values = files_[match.tensor->file].Read(match.tensor->key, begin, count);
    if (match.scale == nullptr) return values;
    at::Tensor scales = files_[match.scale->file].Read(match.scale->key).flatten().to(at::kFloat);
    if (scales.numel() > 1) {
      const int64_t columns = c10::multiply_integers(match.tensor->shape) / scales.numel();
      scales = scales.index_select(0, at::arange(begin, begin + count).div(columns, "floor"));
    }
    return values.to(at::kFloat).mul_(scales);
  }

  StoredTensors stored_;
  std::vector<SafetensorsFile> files_;
  std::map<std::string, StoredTensors::Match> matches_;
};

}  // namespace

WeightSource RandomWeights(uint64_t seed) {
  // Each block of this many elements has its own random generator, so a rank can generate just its
  // shard, and use all its threads to do so.
  constexpr int64_t kRun = 1 << 16;
  return [seed](const Parameter& parameter, int64_t begin, int64_t count) {
    const auto [mean, deviation] = parameter.initial;
    if (deviation == 0) return at::full({count}, mean, at::kFloat);
    const double low = mean - std::numbers::sqrt3 * deviation;
    const double high = mean + std::numbers::sqrt3 * deviation;
    const uint64_t name_bits = BitsOfName(seed, parameter);
    const int64_t first = begin / kRun;
    const at::Tensor runs = at::empty({(begin + count - 1) / kRun - first + 1, kRun}, at::kFloat);
    at::parallel_for(0, runs.size(0), 1, [&](int64_t from, int64_t to) {
      for (int64_t run = from; run < to; ++run) {
        const uint64_t bits = RandomBits(name_bits, Purpose::kWeights, first + run);
        runs[run].uniform_(low, high, at::make_generator<at::CPUGeneratorImpl>(bits));
      }
    });
    return runs.flatten().narrow(0, begin - first * kRun, count);
  };
}

WeightSource PretrainedWeights(const std::filesystem::path& path, const model::Model& model) {
  return [reader = std::make_shared<const PretrainedReader>(path, model)](
             const Parameter& parameter, int64_t begin, int64_t count) {
    return reader->Read(parameter, begin, count);
  };
}

WeightFingerprint::WeightFingerprint(at::Device device)
    : sum_(at::zeros({1}, at::device(device).dtype(at::kLong))) {}

// The checksum is the sum, modulo 2^64, of each value's fp32 bits times one odd number for its
// index and one for its parameter's name. A sum does not depend on which rank reads which value.
WeightSource WeightFingerprint::Watch(WeightSource source) const {
  constexpr int64_t kAtOnce = 1 << 22;
  return [source = std::move(source), sum = sum_](const Parameter& parameter, int64_t begin,
                                                  int64_t count) {
    at::Tensor values = source(parameter, begin, count).to(sum.device());
    const auto of_name = static_cast<int64_t>(BitsOfName(0, parameter) | 1);
    for (const at::Tensor& run : values.split(kAtOnce)) {
      const at::Tensor places = at::arange(run.numel(), sum.options()).mul_(2).add_(2 * begin + 1);
      sum.add_(places.mul_(run.to(at::kFloat).view(at::kInt)).sum().mul_(of_name));
      begin += run.numel();
    }
    return values;
  };
}

uint64_t WeightFingerprint::Finish(const attention::ProcessGroup& ranks) const {
  const at::Tensor sum = sum_.cpu();
  ranks.AllReduce(sum).Wait();
  return std::max<uint64_t>(1, sum.item<int64_t>());
}

}  // namespace dsv::trainer
