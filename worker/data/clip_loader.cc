#include "worker/data/clip_loader.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <c10/core/DeviceGuard.h>

#include <utility>
#include <vector>

#include "worker/io/errors.h"
#include "worker/io/random.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

at::Tensor ReadText(const std::filesystem::path& file, int64_t tokens, int64_t width,
                    const std::string& name) {
  const at::Tensor text = SafetensorsFile(file).Read(name);
  if (text.dim() != 2 || text.size(0) > tokens || text.size(1) != width ||
      !text.is_floating_point()) {
    throw JobError(c10::str(file.string(), ": ", name, " is ", text.scalar_type(), text.sizes(),
                            "; allowed: real numbers, [at most ", tokens, ", ", width, "]"));
  }
  return at::constant_pad_nd(text, {0, 0, 0, tokens - text.size(0)});
}

ClipLoader::ClipLoader(std::filesystem::path folder, const Manifest& manifest,
                       const ModelShape& model, const at::TensorOptions& compute)
    : folder_(std::move(folder)), manifest_(&manifest), patcher_(model), compute_(compute) {}

at::Tensor ClipLoader::ReadVideo(const ManifestClip& clip) const {
  const std::filesystem::path file = folder_ / clip.file;
  at::Tensor video = SafetensorsFile(file).Read("video");
  const std::vector<int64_t> shape = {manifest_->channels, clip.shape.frames, clip.shape.height,
                                      clip.shape.width};
  if (video.sizes() != shape || !video.is_floating_point()) {
    throw JobError(c10::str(file.string(), ": video is ", video.scalar_type(), video.sizes(),
                            ", but the manifest promises real numbers, ", at::IntArrayRef(shape),
                            "; run `dsv prepare` again"));
  }
  return video;
}

at::Tensor ClipLoader::ForUpload(const at::Tensor& tensor, at::ScalarType dtype) const {
  if (compute_.device().is_cpu()) return tensor.to(dtype);
  // Pinning opens a context on the thread's current GPU, which is otherwise the first.
  const c10::DeviceGuard guard(compute_.device());
  return at::empty(tensor.sizes(), at::dtype(dtype).pinned_memory(true)).copy_(tensor);
}

Batch ClipLoader::Load(const MicroBatch& samples) {
  if (samples.empty()) return {};
  const at::ScalarType dtype = compute_.dtype().toScalarType();
  const at::ScalarType precise = at::toOpMathType(dtype);
  std::vector<at::Tensor> inputs, targets, texts;
  std::vector<double> sigmas;
  for (const Sample& sample : samples) {
    const ManifestClip& clip = manifest_->clips[sample.clip];
    const at::Tensor video = ReadVideo(clip).to(precise);
    const at::Tensor noise = NormalNoise(sample.noise_bits, video.sizes()).to(precise);
    inputs.push_back(patcher_.ToTokens(at::lerp(video, noise, sample.sigma)));
    targets.push_back(patcher_.ToTokens(noise - video));
    texts.push_back(ReadText(folder_ / (sample.empty_caption ? manifest_->empty_text : clip.file),
                             manifest_->text_tokens, manifest_->text_dim));
    sigmas.push_back(sample.sigma);
  }
  return {.grid = patcher_.Grid(manifest_->clips[samples[0].clip].shape),
          .input = ForUpload(at::stack(inputs, 1), dtype),
          .target = ForUpload(at::stack(targets, 1), precise),
          .text = ForUpload(at::stack(texts), dtype),
          .sigma = ForUpload(at::tensor(sigmas, at::kDouble), at::kDouble)};
}

}  // namespace dsv::trainer
