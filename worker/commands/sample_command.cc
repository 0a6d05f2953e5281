#include <ATen/ATen.h>
#include <unistd.h>

#include <filesystem>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/system/files.h"
#include "common/system/log.h"
#include "worker/checkpoint/job_weights.h"
#include "worker/commands/commands.h"
#include "worker/commands/moved_model.h"
#include "worker/engine/device.h"
#include "worker/engine/rank_memory.h"
#include "worker/io/errors.h"
#include "worker/sample/codecs.h"
#include "worker/sample/sampler.h"

namespace dsv::trainer {
namespace {

namespace fs = std::filesystem;

v1::JobSpec JobToSample(const SampleFlags& flags, const Checkpoint& checkpoint) {
  const v1::CheckpointState& state = checkpoint.state();
  v1::JobSpec job = JobAsItIsNow(state, flags.source);
  if (flags.attention == "dense") {
    job.set_attention(v1::ATTENTION_DENSE);
  } else if (job.attention() != v1::ATTENTION_DSV) {
    throw JobError("--attention is dsv, but the job trained dense and has no predictors");
  }
  // bf16 is for a GPU's speed; on most CPUs it is far slower.
  const v1::Precision precision = job.training().precision();
  if (precision == v1::PRECISION_BF16 || precision == v1::PRECISION_FP8)
    job.mutable_training()->clear_precision();
  job.mutable_training()->set_batch_size(1);
  job.clear_parallel();
  job.mutable_parallel()->set_ranks(1);
  job.mutable_parallel()->set_layout(v1::LAYOUT_POLICY_PLANNED);

  if (flags.lora_strength && job.lora().rank() == 0) {
    throw JobError("--lora-strength is set, but the job has no LoRA");
  }

  v1::SamplesSpec& settings = *job.mutable_samples();
  if (!settings.has_seed()) settings.set_seed(job.seed());
  if (flags.frames) settings.set_frames(*flags.frames);
  if (flags.size) settings.set_size(*flags.size);
  if (flags.steps) settings.set_denoising_steps(*flags.steps);
  if (flags.guidance) {
    settings.set_guidance(*flags.guidance);
    settings.clear_low_noise_guidance();
  }
  if (flags.low_noise_guidance) settings.set_low_noise_guidance(*flags.low_noise_guidance);
  if (flags.shift) settings.set_shift(*flags.shift);
  if (flags.sampler) settings.set_sampler(*flags.sampler);
  if (flags.negative_prompt) settings.set_negative_prompt(*flags.negative_prompt);
  settings.clear_images();
  settings.clear_last_images();
  if (flags.image) settings.add_images(*flags.image);
  if (flags.last_image) settings.add_last_images(*flags.last_image);
  const Recipe recipe = RecipeOf(job, checkpoint.shape(), !state.data().model().empty());
  FillSamplerDefaults(recipe, settings);
  CheckTakesImages(job, checkpoint.shape(), recipe);
  if (flags.image && recipe.takes_first_frame && job.training().image_share() == 0) {
    std::cerr << "warning: the run's training.image_share was 0, so it was never trained to start "
                 "from an image.\n";
  }
  return job;
}

// Returns the number of blocks whose weights must stay in host memory. Throws if the video cannot
// fit even so.
int64_t FitOnDevice(const RankModelOptions& model, const v1::DataSummary& data,
                    const ClipShape& size, at::Device device) {
  const ClipShape grid = TokenGrid(model.shape, size);
  planner::JobSize job{model.job, model.shape, grid.volume()};
  const double memory = MeasureDevice({.device = device}, job);
  const double usable = planner::UsableBytes(job, memory);
  const planner::SamplingPlan plan = planner::PlanSampling(job, memory);
  if (plan.bytes <= usable) return plan.streamed_blocks;

  int64_t frames = grid.frames;
  do {
    job.tokens = --frames * grid.height * grid.width;
  } while (frames > 0 && planner::PlanSampling(job, memory).bytes > usable);
  throw JobError(absl::StrFormat(
      "that video needs about %.1f GiB, but %s has %.1f; %s", plan.bytes / planner::kGiB,
      device.str(), usable / planner::kGiB,
      frames == 0
          ? "not one frame of that --size would fit"
          : absl::StrCat("at that --size, --frames ",
                         1 + (frames * model.shape.patch[0] - 1) * data.stride(0), " would fit")));
}

// The data may have moved along with the run, so it is first looked for at the same place relative
// to the run's folder. A checkpoint is in RUN/attempts/N/checkpoints.
fs::path ExampleClip(const SampleFlags& flags, const v1::CheckpointState& state,
                     const std::string& purpose) {
  fs::path clip = fs::path(state.job().data()) / state.data().file();
  const fs::path run = fs::canonical(flags.source.checkpoint) / "../../../..";
  fs::path moved = (run / clip.lexically_relative(state.job().output())).lexically_normal();
  if (std::error_code ignored; fs::is_regular_file(moved, ignored)) return moved;
  if (fs::exists(clip)) return clip;
  throw JobError(absl::StrCat(purpose, " needs the clip ", clip.string(), ", which is gone"));
}

Prompt PromptOf(const SampleFlags& flags, const Checkpoint& checkpoint, const v1::JobSpec& job,
                const SamplerOptions& sampler, const Codecs& codecs) {
  const v1::CheckpointState& state = checkpoint.state();
  Prompt prompt;
  if (flags.text_file) {
    prompt = ReadPrompt(*flags.text_file, 0);
  } else {
    const fs::path encoded = absl::StrCat(flags.out, ".prompt-", getpid(), ".safetensors");
    codecs.EncodePrompts({flags.prompt.value_or(state.data().caption())}, sampler.settings,
                         sampler.size, encoded, [] {});
    prompt = ReadPrompt(encoded, 0);
    fs::remove(encoded);
  }
  if (prompt.image.empty() && NeedsImage(job, checkpoint.shape())) {
    if (sampler.size != VideoSize({}, state.data(), checkpoint.shape())) {
      throw JobError("the model starts from an image, so another size or length needs --image");
    }
    TakeImageOfClip(ExampleClip(flags, state, "sampling without --image"), job, checkpoint.shape(),
                    prompt);
  }
  CheckPrompt(prompt, checkpoint.shape(), sampler);
  return prompt;
}

at::Tensor Generate(const SampleFlags& flags, const Checkpoint& checkpoint, const Codecs& codecs,
                    const Mesh& mesh) {
  const v1::CheckpointState& state = checkpoint.state();
  RankModelOptions options{.job = JobToSample(flags, checkpoint),
                           .shape = checkpoint.shape(),
                           .max_tokens = state.data().max_tokens(),
                           .calibration = state.calibration(),
                           .training = false};
  const v1::JobSpec& job = options.job;
  const SamplerOptions sampler{.settings = job.samples(),
                               .size = VideoSize(job.samples(), state.data(), options.shape),
                               .text_tokens = state.data().text_tokens(),
                               .seed = flags.seed.value_or(job.samples().seed())};
  options.plan.streamed_blocks = FitOnDevice(options, state.data(), sampler.size, mesh.device);
  const std::string slot = checkpoint.ChooseSlot(flags.source.weights);
  for (const ExpertSpec& expert : ExpertsOf(job.model())) CheckBaseExists(job, expert);
  const Prompt prompt = PromptOf(flags, checkpoint, job, sampler, codecs);

  RankModel model(options, mesh);
  for (Expert& expert : model.experts()) {
    const JobWeights weights(job, expert.spec, *expert.model, &checkpoint, slot, mesh.device,
                             flags.lora_strength.value_or(1));
    expert.weights.Load(weights.source());
    weights.CheckBase(mesh.weights, kChangedBaseAdvice);
    if (job.attention() == v1::ATTENTION_DSV && expert.spec.learns) {
      expert.attention.LoadState(checkpoint.ReadAttention(expert.spec.name));
    }
  }
  LogInfo(model.learners()[0]->attention.Describe());
  return GenerateVideo(model, mesh, prompt, sampler);
}

void CheckMayWrite(const SampleFlags& flags, const fs::path& out) {
  if (fs::is_directory(out))
    throw JobError("--out is the folder " + flags.out + "; allowed: a file");
  for (const fs::path& file : {out, UndecodedFile(out)}) {
    if (flags.overwrite || !fs::exists(file) || IsSample(file)) continue;
    throw JobError(absl::StrCat(file.string(), " exists and is not an earlier sample; choose ",
                                "another --out, or replace it with --overwrite"));
  }
}

// Renames an earlier sample, such as cat.mp4, to the first free name of the form cat.1.mp4.
void SetAside(const fs::path& file) {
  if (!fs::exists(file)) return;
  fs::path kept = file;
  for (int number = 1; fs::exists(kept); ++number) {
    kept.replace_filename(
        absl::StrCat(file.stem().string(), ".", number, file.extension().string()));
  }
  OrThrow(RenameDurably(file, kept));
  std::cerr << "note: the earlier sample is now " << kept.string() << ".\n";
}

}  // namespace

void Sample(const SampleFlags& flags) {
  const fs::path out = fs::absolute(flags.out);
  CheckMayWrite(flags, out);
  const Mesh mesh{.device = OpenDevice(flags.compute.device, flags.compute.threads)};
  const Checkpoint checkpoint(flags.source.checkpoint, mesh.job);
  OrThrow(CreateFolders(out.parent_path()));
  DecodeOptions decoding;
  if (flags.beside) decoding.beside = ExampleClip(flags, checkpoint.state(), "--beside");

  v1::DataSummary data = checkpoint.state().data();
  if (!flags.source.model.empty() && !data.model().empty()) {
    data.set_model(fs::absolute(flags.source.model));
  }
  const Codecs codecs(data, mesh.device);
  const at::Tensor video = Generate(flags, checkpoint, codecs, mesh);
  if (!flags.overwrite) {
    SetAside(out);
    SetAside(UndecodedFile(out));
  }
  if (out.extension() == ".safetensors") {
    WriteUndecoded(video, out);
  } else {
    codecs.WriteVideo(video, out, decoding);
  }
}

}  // namespace dsv::trainer
