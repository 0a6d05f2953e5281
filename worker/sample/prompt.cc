#include "worker/sample/prompt.h"

#include <ATen/ATen.h>

#include <initializer_list>
#include <string>

#include "absl/strings/str_cat.h"
#include "worker/io/errors.h"

namespace dsv::trainer {
namespace {

// Reads the tensor `prefix + name + suffix` for each name, and skips those that the file lacks.
TensorMap ReadAny(const SafetensorsFile& file, std::initializer_list<const char*> names,
                  const std::string& prefix = "", const std::string& suffix = "") {
  TensorMap tensors;
  for (const char* name : names) {
    const std::string key = absl::StrCat(prefix, name, suffix);
    if (file.entries().contains(key)) tensors[name] = file.Read(key);
  }
  return tensors;
}

TensorMap ReadCaption(const SafetensorsFile& file, const std::string& prefix = "",
                      const std::string& suffix = "") {
  TensorMap tensors = ReadAny(file, {kGlyphInput}, prefix, suffix);
  tensors[kTextInput] = file.Read(absl::StrCat(prefix, kTextInput, suffix));
  return tensors;
}

}  // namespace

Prompt ReadPrompt(const std::filesystem::path& file, size_t index) {
  const SafetensorsFile prompts(file);
  const std::string number = absl::StrCat(".", index);
  return {ReadCaption(prompts, "", number), ReadCaption(prompts, "empty_"),
          ReadAny(prompts, {kConditionInput, kImageInput, kFirstFrame}, "", number)};
}

Prompt StoredPrompt(const std::filesystem::path& clip, const std::filesystem::path& empty_text) {
  return {ReadCaption(SafetensorsFile(clip)), ReadCaption(SafetensorsFile(empty_text))};
}

bool NeedsImage(const v1::JobSpec& job, const ModelShape& shape) {
  return shape.image_to_video || job.training().image_share() == 1;
}

void TakeImageOfClip(const std::filesystem::path& clip, const v1::JobSpec& job,
                     const ModelShape& shape, Prompt& prompt) {
  if (!NeedsImage(job, shape)) return;
  const SafetensorsFile file(clip);
  // The VAE is causal, so a clip's first latent frame encodes only the first video frame.
  prompt.image = shape.image_to_video
                     ? ReadAny(file, {kConditionInput, kImageInput})
                     : TensorMap{{kFirstFrame, file.Read("video").narrow(1, 0, 1)}};
}

void CheckTakesImages(const v1::JobSpec& job, const ModelShape& shape, const Recipe& recipe) {
  if (job.samples().images().empty() || shape.image_to_video || recipe.takes_first_frame ||
      job.training().image_share() > 0) {
    return;
  }
  throw JobError(absl::StrCat("the image ", job.samples().images(0),
                              " cannot be used, since the model makes videos from text alone"));
}

}  // namespace dsv::trainer
