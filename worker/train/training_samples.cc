#include "worker/train/training_samples.h"

#include <exception>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/rpc/clock.h"
#include "common/run/run_layout.h"
#include "common/system/files.h"
#include "worker/engine/agreement.h"
#include "worker/io/errors.h"
#include "worker/train/trainer.h"

namespace dsv::trainer {
namespace {

// This far exceeds CPU decoding time. It only stops a stuck decoder from blocking a finished job.
constexpr absl::Duration kLongestDecoding = absl::Hours(2);
constexpr size_t kMaxPromptBytes = 1 << 20;

v1::TrainerEvent NotWritten(const v1::Sample& sample, const std::string& reason) {
  v1::TrainerEvent event;
  event.set_warning(absl::StrCat(sample.path(), " was not written: ", reason));
  return event;
}

}  // namespace

TrainingSamples::TrainingSamples(const JobSetup& setup, const std::filesystem::path& attempt_folder,
                                 const Mesh& mesh, Announce announce)
    : folder_(attempt_folder / kSamplesFolderName),
      mesh_(mesh),
      announce_(std::move(announce)),
      data_(Summarize(setup.data.summary, setup.model.shape)),
      codecs_(data_, mesh.device) {
  const v1::JobSpec& job = setup.model.job;
  const v1::SamplesSpec& spec = job.samples();
  options_ = {.settings = spec,
              .size = VideoSize(spec, data_, setup.model.shape),
              .text_tokens = data_.text_tokens(),
              .seed = static_cast<uint64_t>(spec.has_seed() ? spec.seed() : job.seed()),
              .dense = RunsDenseAfterTraining(job)};
  CheckTakesImages(job, setup.model.shape, setup.recipe);
  if (spec.images().empty() && NeedsImage(job, setup.model.shape) &&
      options_.size != VideoSize({}, data_, setup.model.shape)) {
    throw JobError(
        "the model starts from an image, so samples.size and samples.frames need samples.images");
  }
  texts_.assign(spec.prompts().begin(), spec.prompts().end());
  if (texts_.empty()) texts_.push_back(data_.caption());

  const bool stored =
      spec.prompts().empty() && spec.images().empty() && spec.negative_prompt().empty();
  const std::filesystem::path encoded = folder_ / "prompts.safetensors";
  RunOnAllOrNone(mesh.job, [&] {
    if (mesh.job.rank() != 0) return;
    if (const absl::Status made = CreateFolder(folder_); !made.ok()) {
      throw JobError(std::string(made.message()), /*transient=*/true);
    }
    if (stored) return;
    codecs_.EncodePrompts(texts_, spec, options_.size, encoded,
                          [this] { announce_(v1::ACTIVITY_LOADING); });
  });
  for (size_t index = 0; index < texts_.size(); ++index) {
    Prompt& prompt =
        prompts_.emplace_back(stored ? StoredPrompt(data_.file(), setup.data.summary.empty_text)
                                     : ReadPrompt(encoded, index));
    if (spec.images().empty()) TakeImageOfClip(data_.file(), job, setup.model.shape, prompt);
    CheckPrompt(prompt, setup.model.shape, options_);
  }
}

void TrainingSamples::Generate(RankModel& model, int64_t step, double spare_bytes) {
  for (size_t index = 0; index < prompts_.size(); ++index) {
    announce_(v1::ACTIVITY_SAMPLING);
    const at::Tensor video = GenerateVideo(model, mesh_, prompts_[index], options_);
    if (mesh_.job.rank() != 0) continue;
    v1::Sample sample;
    sample.set_step(step);
    sample.set_prompt(texts_[index]);
    sample.set_path(folder_ / absl::StrFormat("step-%08d-%d.mp4", step, index));
    try {
      OrThrow(WriteFileAtomically(PromptFileOf(sample.path()), sample.prompt()));
      WriteUndecoded(video, UndecodedFile(sample.path()));
      waiting_.push_back(sample);
    } catch (const JobError& error) {
      events_.push_back(NotWritten(sample, error.what()));
    }
  }
  spare_bytes_ = spare_bytes;
  StartDecoder();
}

void TrainingSamples::TakeOverUndecoded(int64_t step, double spare_bytes) {
  if (mesh_.job.rank() != 0) return;
  const std::filesystem::path run = folder_.parent_path().parent_path().parent_path();
  for (const StoredSample& stored : OrThrow(ListSamples(run))) {
    if (stored.decoded || stored.step > step) continue;
    v1::Sample sample;
    sample.set_step(stored.step);
    sample.set_prompt(ReadFile(PromptFileOf(stored.path), kMaxPromptBytes).value_or(""));
    sample.set_path(folder_ / stored.path.filename());
    std::error_code ignored;
    std::filesystem::remove(stored.path.string() + kPartialSuffix, ignored);
    std::filesystem::rename(PromptFileOf(stored.path), PromptFileOf(sample.path()), ignored);
    const absl::Status moved =
        RenameDurably(UndecodedFile(stored.path), UndecodedFile(sample.path()));
    if (moved.ok()) {
      waiting_.push_back(sample);
    } else {
      events_.push_back(NotWritten(sample, std::string(moved.message())));
    }
  }
  spare_bytes_ = spare_bytes;
  StartDecoder();
}

void TrainingSamples::StartDecoder() {
  if (!running_.empty() || waiting_.empty()) return;
  running_ = std::exchange(waiting_, {});
  std::vector<std::filesystem::path> files;
  files.reserve(running_.size());
  for (const v1::Sample& sample : running_) files.emplace_back(sample.path());
  try {
    decoder_ = codecs_.StartDecoding(files, {.spare_bytes = spare_bytes_});
    deadline_ = rpc::MonotonicNow() + running_.size() * kLongestDecoding;
  } catch (const std::exception& error) {
    for (const v1::Sample& sample : std::exchange(running_, {})) {
      events_.push_back(NotWritten(sample, error.what()));
    }
  }
}

std::vector<v1::TrainerEvent> TrainingSamples::Collect() {
  if (running_.empty()) return std::exchange(events_, {});
  const std::optional<ExitStatus> exit = rpc::MonotonicNow() < deadline_
                                             ? decoder_->Poll()
                                             : decoder_->Terminate(absl::ZeroDuration());
  // The decoder writes videos atomically and in order, so a file that exists is complete.
  std::error_code ignored;
  for (; !running_.empty(); running_.erase(running_.begin())) {
    const v1::Sample& sample = running_.front();
    if (std::filesystem::exists(sample.path(), ignored)) {
      std::filesystem::remove(UndecodedFile(sample.path()), ignored);
      *events_.emplace_back().mutable_sample() = sample;
    } else if (exit) {
      events_.push_back(
          NotWritten(sample, "its decoder " + exit->ToString() + "; the log says why"));
    } else {
      break;
    }
  }
  StartDecoder();
  return std::exchange(events_, {});
}

}  // namespace dsv::trainer
