#include "worker/train/training_samples.h"

#include <exception>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/files.h"
#include "worker/data/clip_loader.h"
#include "worker/engine/agreement.h"
#include "worker/io/errors.h"
#include "worker/train/trainer.h"

namespace dsv::trainer {

TrainingSamples::TrainingSamples(const JobSetup& setup, const std::filesystem::path& attempt_folder,
                                 const Ranks& ranks, Channel& channel)
    : folder_(attempt_folder / "samples"),
      ranks_(ranks),
      channel_(channel),
      data_(Summarize(setup.data.summary, setup.model.shape)),
      codecs_(data_, ranks.device) {
  const v1::JobSpec& job = setup.model.job;
  const Manifest& manifest = setup.data.summary;
  options_ = {.size = {data_.shape(0), data_.shape(1), data_.shape(2)},
              .steps = job.samples().denoising_steps(),
              .guidance = job.samples().has_guidance() ? job.samples().guidance() : 5,
              .timestep_shift = job.training().timestep_shift(),
              .seed = static_cast<uint64_t>(job.seed())};
  texts_.assign(job.samples().prompts().begin(), job.samples().prompts().end());

  const std::filesystem::path encoded = folder_ / "prompts.safetensors";
  RunOnAllOrNone(ranks.job, [&] {
    if (ranks.job.rank() != 0) return;
    OrThrow(CreateFolders(folder_));
    if (!texts_.empty()) codecs_.EncodePrompts(texts_, encoded);
  });
  for (size_t index = 0; index < texts_.size(); ++index) {
    prompts_.push_back(codecs_.ReadPrompt(encoded, index, manifest.text_dim));
  }
  if (texts_.empty()) {
    const auto read = [&](const std::string& file) {
      return ReadText(file, manifest.text_tokens, manifest.text_dim);
    };
    texts_.push_back(data_.caption());
    prompts_.push_back({read(data_.file()), read(manifest.empty_text)});
  }
}

void TrainingSamples::Generate(RankModel& model, int64_t step) {
  for (size_t index = 0; index < prompts_.size(); ++index) {
    const at::Tensor video = GenerateVideo(model, ranks_, prompts_[index], options_);
    if (ranks_.job.rank() == 0) Publish(video, step, index);
    // On the host, so that no GPU collective is left waiting for the decoder.
    ranks_.job.Barrier();
  }
}

void TrainingSamples::Publish(const at::Tensor& video, int64_t step, size_t index) const {
  v1::TrainerEvent event;
  v1::Sample& sample = *event.mutable_sample();
  sample.set_step(step);
  sample.set_prompt(texts_[index]);
  sample.set_path(folder_ / absl::StrFormat("step-%08d-%d.mp4", step, index));
  try {
    codecs_.WriteVideo(video, sample.path());
    channel_.Send(event);
  } catch (const std::exception& error) {
    channel_.SendWarning(absl::StrCat(sample.path(), " was not written: ", error.what()));
  }
}

}  // namespace dsv::trainer
