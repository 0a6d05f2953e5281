// Works out a model's sizes from what a job says about it. Nothing here needs LibTorch.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/data/manifest.h"
#include "dsv/v1/job_spec.pb.h"
#include "models/family.h"
#include "models/shape.h"

namespace dsv {

// Returns `spec` with its family and every size set. The sizes come from `spec.pretrained` if it is
// given. Otherwise the preset fills in those that `spec` leaves unset. The default preset is
// `small` on GPUs and `tiny` on CPUs, and both use larger patches for pixels than for latents.
// `experts` and `expert_boundary` are set if and only if the model has two experts. Resolving the
// result again changes nothing.
absl::StatusOr<v1::ModelSpec> ResolveModel(const v1::ModelSpec& spec, bool on_gpu,
                                           DataSpace space = DataSpace::kPixel);

// Returns the model's shape for this data. It fails if a pretrained model does not suit the data.
absl::StatusOr<ModelShape> ShapeForData(const v1::ModelSpec& resolved, const Manifest& data);

// Like ShapeForData, but assumes the family's usual latents and encoders.
ModelShape NominalShape(const v1::ModelSpec& resolved);

// Under `training.frozen_weights: fp8`, this many consecutive weights share a scale.
inline constexpr int64_t kFp8WeightsPerScale = 128;

// One of a job's transformers. Wan 2.2 has two, called experts, for high and low noise levels.
struct ExpertSpec {
  std::string name;  // "high" or "low"; empty if there is only one.
  // The range of noise levels that it handles.
  double least_sigma = 0;
  double most_sigma = 1;
  bool learns = true;
};

// The high-noise expert comes first.
std::vector<ExpertSpec> ExpertsOf(const v1::ModelSpec& resolved);
int TrainedExperts(const v1::ModelSpec& resolved);
// Returns the number of experts to load. A frozen expert is loaded only to generate samples.
int HeldExperts(const v1::JobSpec& job);

// Returns the number of transformer blocks in all trained experts together. Per-block attention
// settings list the blocks of one trained expert after another.
int AttentionBlocks(const v1::ModelSpec& resolved);

bool DrawsSamples(const v1::JobSpec& job);

// Returns the layers of each block that the job's LoRA adapts. The job must pass CheckJobForModel.
std::vector<BlockLayer> AdaptedLayers(const v1::JobSpec& job, const ModelShape& shape);

// Returns a clip's number of tokens along each axis. Each axis is cropped to whole patches, or
// padded if it is shorter than one patch.
ClipShape TokenGrid(const ModelShape& shape, const ClipShape& clip);

// Returns the number of tokens in the largest clip.
int64_t MaxTokens(const ModelShape& shape, const Manifest& data);

}  // namespace dsv
