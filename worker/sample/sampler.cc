#include "worker/sample/sampler.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <string>
#include <vector>

#include "common/job/sample_size.h"
#include "common/system/files.h"
#include "models/stored/pretrained.h"
#include "worker/data/patches.h"
#include "worker/io/errors.h"
#include "worker/io/random.h"
#include "worker/sample/solver.h"

namespace dsv::trainer {
namespace {

constexpr int64_t kAnySize = -1;

void CheckTensor(const TensorMap& tensors, const std::string& name,
                 const std::vector<int64_t>& sizes) {
  const auto found = tensors.find(name);
  if (found == tensors.end())
    throw JobError("the model takes `" + name + "`, which the prompt lacks");
  const at::Tensor& tensor = found->second;
  if (tensor.is_floating_point() &&
      std::ranges::equal(tensor.sizes(), sizes, [](int64_t has, int64_t wanted) {
        return wanted == kAnySize || has == wanted;
      })) {
    return;
  }
  throw JobError(c10::str("the prompt's ", name, " is ", tensor.scalar_type(), tensor.sizes(),
                          "; allowed: real numbers, ", at::IntArrayRef(sizes),
                          ", where -1 is any size"));
}

// Every rank holds all of a video's tokens, since their split varies by caption and by expert.
class Denoiser {
 public:
  Denoiser(RankModel& model, const Mesh& mesh, const Prompt& prompt, const SamplerOptions& options)
      : model_(model),
        mesh_(mesh),
        patcher_(model.shape()),
        grid_(patcher_.Grid(options.size)),
        dense_(options.dense) {
    for (const TensorMap* caption : {&prompt.caption, &prompt.negative}) {
      model::Inputs& inputs = inputs_.emplace_back();
      TensorMap whole = *caption;
      if (model.shape().image_to_video && prompt.image.contains(kImageInput)) {
        whole[kImageInput] = prompt.image.at(kImageInput);
      }
      for (auto [name, tensor] : whole) {
        inputs.lengths[name] = {tensor.size(0)};
        if (name == kTextInput) {
          tensor = at::constant_pad_nd(tensor, {0, 0, 0, options.text_tokens - tensor.size(0)});
        }
        inputs.named[name] = tensor.to(model.compute()).unsqueeze(0);
      }
    }
    if (model.shape().image_to_video) {
      condition_ = Tokens(prompt.image.at(kConditionInput)).to(model.compute());
    } else if (prompt.image.contains(kFirstFrame)) {
      const at::Tensor& frame = prompt.image.at(kFirstFrame);
      const std::vector<int64_t> later = {0, 0, 0, 0, 0, options.size.frames - 1};
      first_frame_ = Tokens(at::constant_pad_nd(frame, later));
      in_first_frame_ = Tokens(at::constant_pad_nd(at::ones_like(frame), later)) > 0;
    }
  }

  // Returns [1, tokens, patch values] on the device, in fp32 or fp64.
  at::Tensor Tokens(const at::Tensor& video) {
    const at::TensorOptions& compute = model_.compute();
    const at::ScalarType precise = at::toOpMathType(compute.dtype().toScalarType());
    return patcher_.ToTokens(video).to(compute.dtype(precise)).unsqueeze(0);
  }
  at::Tensor Video(const at::Tensor& x) {
    return patcher_.ToVideo(WithFirstFrame(x)[0].cpu(), grid_);
  }

  at::Tensor Flow(Expert& expert, const at::Tensor& x, double sigma, bool negative,
                  Runner::Selections* selections) {
    model::Inputs inputs = inputs_[negative ? 1 : 0];
    const Placement placement = expert.runner.Place(grid_, inputs.lengths, {sigma});
    const auto own = [&](const at::Tensor& tokens) {
      return tokens.slice(1, placement.video_tokens.begin, placement.video_tokens.end);
    };
    inputs.patches = own(WithFirstFrame(x)).to(model_.compute());
    inputs.sigma = at::full({1}, sigma, x.options().dtype(at::kDouble));
    if (first_frame_.defined()) inputs.first_frame_sigma = at::zeros_like(inputs.sigma);
    if (condition_.defined()) inputs.named[kConditionInput] = own(condition_);
    // The other ranks' tokens stay zero, so that a sum gathers them.
    at::Tensor flow = at::zeros_like(x);
    own(flow).copy_(expert.runner.Predict(inputs, placement, {.dense = dense_}, selections));
    mesh_.context.AllReduce(flow).Wait();
    return flow;
  }

 private:
  at::Tensor WithFirstFrame(const at::Tensor& x) const {
    return first_frame_.defined() ? at::where(in_first_frame_, first_frame_, x) : x;
  }

  RankModel& model_;
  const Mesh& mesh_;
  Patcher patcher_;
  sparsity::TokenGrid grid_;
  bool dense_;
  std::vector<model::Inputs> inputs_;  // For the prompt, and for the negative prompt.
  at::Tensor condition_, first_frame_, in_first_frame_;
};

}  // namespace

Recipe RecipeOf(const v1::JobSpec& job, const ModelShape& shape, bool encodes_text) {
  const v1::ModelSpec& model = job.model();
  if (model.pretrained().empty()) return {.shift = job.training().timestep_shift()};
  // A fully fine-tuned model can be sampled even after its pretrained model has been deleted.
  Recipe recipe = PathExists(model.pretrained())
                      ? OrThrow(ReadPretrained(model)).recipe
                      : FamilyOf(shape).RecipeFor(shape, model.has_experts());
  if (!encodes_text) recipe.negative_prompt.clear();
  return recipe;
}

void FillSamplerDefaults(const Recipe& recipe, v1::SamplesSpec& settings) {
  if (!settings.has_sampler()) settings.set_sampler(recipe.sampler);
  if (!settings.has_shift()) settings.set_shift(recipe.shift);
  if (!settings.has_negative_prompt()) settings.set_negative_prompt(recipe.negative_prompt);
  if (settings.has_guidance()) return;
  settings.set_guidance(recipe.guidance);
  if (!settings.has_low_noise_guidance() && recipe.low_noise_guidance) {
    settings.set_low_noise_guidance(*recipe.low_noise_guidance);
  }
}

ClipShape VideoSize(const v1::SamplesSpec& settings, const v1::DataSummary& data,
                    const ModelShape& shape) {
  if (data.shape_size() != 3 || data.stride_size() != 3) {
    throw JobError("the checkpoint does not say what size its clips were");
  }
  return OrThrow(SampleSize(settings, {data.shape(0), data.shape(1), data.shape(2)},
                            {data.stride(0), data.stride(1), data.stride(2)}, shape.patch));
}

void CheckPrompt(const Prompt& prompt, const ModelShape& shape, const SamplerOptions& options) {
  for (const TensorMap* caption : {&prompt.caption, &prompt.negative}) {
    CheckTensor(*caption, kTextInput, {kAnySize, shape.text_dim});
    const int64_t tokens = caption->at(kTextInput).size(0);
    if (tokens < 1 || tokens > options.text_tokens) {
      throw JobError(c10::str("the prompt's text has ", tokens, " tokens; allowed: 1 to ",
                              options.text_tokens));
    }
  }
  const auto [frames, height, width] = options.size;
  if (shape.image_to_video) {
    CheckTensor(prompt.image, kConditionInput, {shape.condition_channels, frames, height, width});
    if (shape.image_dim > 0) CheckTensor(prompt.image, kImageInput, {kAnySize, shape.image_dim});
  } else if (!prompt.image.empty()) {
    if (!FamilyOf(shape).MayKeepFirstFrame(shape)) throw JobError("the model takes no image");
    CheckTensor(prompt.image, kFirstFrame, {shape.channels, 1, height, width});
  }
}

at::Tensor GenerateVideo(RankModel& model, const Mesh& mesh, const Prompt& prompt,
                         const SamplerOptions& options) {
  const v1::SamplesSpec& settings = options.settings;
  const auto [frames, height, width] = options.size;
  Denoiser denoiser(model, mesh, prompt, options);
  const std::unique_ptr<Solver> solver =
      MakeSolver(settings.sampler(), settings.denoising_steps(), settings.shift());
  at::Tensor x = denoiser.Tokens(NormalNoise(RandomBits(options.seed, Purpose::kSampling),
                                             {model.shape().channels, frames, height, width}));
  for (int step = 0; step < settings.denoising_steps(); ++step) {
    const double sigma = solver->Sigma(step);
    Expert& expert = model.ExpertFor(sigma);
    const bool own_guidance = expert.spec.name == "low" && settings.has_low_noise_guidance();
    const double guidance = own_guidance ? settings.low_noise_guidance() : settings.guidance();
    // Guidance magnifies the difference between two passes, so both must attend to the same keys.
    Runner::Selections selections;
    at::Tensor flow =
        denoiser.Flow(expert, x, sigma, /*negative=*/false, guidance != 1 ? &selections : nullptr);
    if (guidance != 1) {
      flow =
          at::lerp(denoiser.Flow(expert, x, sigma, /*negative=*/true, &selections), flow, guidance);
    }
    x = solver->Step(step, x, flow);
  }
  return denoiser.Video(x);
}

}  // namespace dsv::trainer
