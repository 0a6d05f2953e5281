#include "worker/data/clip_loader.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <utility>

#include "worker/data/clip_check.h"
#include "worker/io/errors.h"
#include "worker/io/random.h"

namespace dsv::trainer {
namespace {

constexpr char kMask[] = "mask";

bool HasCells(const SafetensorsFile::Entry& entry, const ClipShape& cells) {
  const std::vector<int64_t>& shape = entry.shape;
  return shape.size() == 4 && ClipShape{shape[1], shape[2], shape[3]} == cells;
}

void CheckCells(const SafetensorsFile& file, const std::string& name, int64_t channels,
                const ClipShape& cells) {
  const SafetensorsFile::Entry& entry = file.Find(name);
  if (HasCells(entry, cells) && entry.shape[0] == channels && at::isFloatingType(entry.dtype)) {
    return;
  }
  const std::vector<int64_t> promised = {channels, cells.frames, cells.height, cells.width};
  throw JobError(c10::str(file.path().string(), ": ", name, " is ", entry.dtype,
                          at::IntArrayRef(entry.shape),
                          ", but the manifest promises real numbers, ", at::IntArrayRef(promised),
                          "; run `dsv prepare` again"));
}

// Reads the cells in `box` from a stored [channels, frames, height, width]. Rows are read whole.
at::Tensor ReadBox(const SafetensorsFile& file, const std::string& name, const CellBox& box) {
  const std::vector<int64_t>& shape = file.Find(name).shape;
  const ClipShape size = box.size();
  std::vector<int64_t> starts;
  for (int64_t channel = 0; channel < shape[0]; ++channel) {
    for (int64_t frame = box.begin.frames; frame < box.end.frames; ++frame) {
      starts.push_back(((channel * shape[1] + frame) * shape[2] + box.begin.height) * shape[3]);
    }
  }
  return file.ReadRuns(name, starts, size.height * shape[3])
      .view({shape[0], size.frames, size.height, shape[3]})
      .slice(3, box.begin.width, box.end.width);
}

at::Tensor PaddedText(const SafetensorsFile& file, const std::string& name, int64_t tokens,
                      int64_t width) {
  const at::Tensor text = file.Read(name);
  if (text.dim() != 2 || text.size(0) > tokens || text.size(1) != width ||
      !text.is_floating_point()) {
    throw JobError(c10::str(file.path().string(), ": ", name, " is ", text.scalar_type(),
                            text.sizes(), "; allowed: real numbers, [at most ", tokens, ", ", width,
                            "]"));
  }
  return at::constant_pad_nd(text, {0, 0, 0, tokens - text.size(0)});
}

}  // namespace

ClipLoader::ClipLoader(const JobData& data, const ModelShape& model,
                       const at::TensorOptions& compute, LocalTokens local_tokens)
    : data_(&data), patcher_(model), compute_(compute), local_tokens_(std::move(local_tokens)) {}

Batch ClipLoader::Load(const MicroBatch& samples) {
  if (samples.empty()) return {};
  const at::ScalarType precise = at::toOpMathType(compute_.dtype().toScalarType());
  const int64_t channels = data_->summary.channels;
  const ClipShape shape = samples[0].clip.shape;
  Batch batch{.samples = samples, .grid = patcher_.Grid(shape)};
  Files files;
  for (const Sample& sample : samples) {
    CheckCells(files.emplace_back(sample.clip.file), "video", channels, shape);
  }
  AddCaptions(samples, files, batch);
  AddWholeTensors(files, shape, batch);
  const sparsity::TokenRange tokens = local_tokens_(batch);
  const TokenShare& share = patcher_.Share(shape, tokens);
  // The check reads whole files, so only the rank that owns a clip's first token runs it. That is
  // enough, since the step cannot finish if that rank fails.
  for (size_t i = 0; tokens.begin == 0 && i < samples.size(); ++i) {
    CheckClipContent(files[i]);
    if (!samples[i].empty_caption) continue;
    const Dataset& dataset = data_->datasets[samples[i].dataset];
    CheckClipContent(SafetensorsFile(dataset.folder / dataset.manifest.empty_text));
  }

  std::vector<at::Tensor> videos, noises;
  for (size_t i = 0; i < samples.size(); ++i) {
    videos.push_back(ReadTokens(files[i], "video", share).to(precise));
    // The whole clip's noise is drawn, so that it does not depend on how the ranks split the
    // tokens.
    const at::Tensor noise =
        NormalNoise(samples[i].noise_bits, {channels, shape.frames, shape.height, shape.width});
    noises.push_back(patcher_.ToTokens(share.cells.Of(noise), share));
  }
  batch.video = ForUpload(at::stack(videos, 1), precise);
  batch.noise = ForUpload(at::stack(noises, 1), precise);
  if (const at::Tensor weights = ReadLossWeights(files, shape, share); weights.defined()) {
    batch.loss_weight = ForUpload(weights, precise);
  }
  AddTokenTensors(files, shape, share, batch);
  return batch;
}

at::Tensor ClipLoader::ReadTokens(const SafetensorsFile& file, const std::string& name,
                                  const TokenShare& share) const {
  return patcher_.ToTokens(ReadBox(file, name, share.cells), share);
}

at::Tensor ClipLoader::ReadLossWeights(const Files& files, const ClipShape& shape,
                                       const TokenShare& share) const {
  const auto masked = [](const SafetensorsFile& file) { return file.entries().contains(kMask); };
  if (std::ranges::none_of(files, masked)) return {};
  const ClipShape box = share.cells.size();
  std::vector<at::Tensor> weights;
  for (const SafetensorsFile& file : files) {
    if (masked(file)) CheckCells(file, kMask, 1, shape);
    const at::Tensor mask = masked(file) ? ReadBox(file, kMask, share.cells).to(at::kFloat)
                                         : at::ones({1, box.frames, box.height, box.width});
    weights.push_back(patcher_.ToTokens(mask.expand({data_->summary.channels, -1, -1, -1}), share));
  }
  return at::stack(weights, 1);
}

void ClipLoader::AddWholeTensors(const Files& files, const ClipShape& shape, Batch& batch) const {
  for (const std::string& name : data_->summary.clip_tensors) {
    if (HasCells(files[0].Find(name), shape)) continue;
    std::vector<at::Tensor> tensors;
    for (const SafetensorsFile& file : files) {
      batch.lengths[name].push_back(tensors.emplace_back(file.Read(name)).size(0));
    }
    batch.whole_tensors[name] = ForUpload(at::stack(tensors), compute_.dtype().toScalarType());
  }
}

void ClipLoader::AddTokenTensors(const Files& files, const ClipShape& shape,
                                 const TokenShare& share, Batch& batch) const {
  for (const std::string& name : data_->summary.clip_tensors) {
    if (batch.whole_tensors.contains(name)) continue;
    std::vector<at::Tensor> tensors;
    for (const SafetensorsFile& file : files) {
      CheckCells(file, name, files[0].Find(name).shape[0], shape);
      tensors.push_back(ReadTokens(file, name, share));
    }
    batch.token_tensors[name] = ForUpload(at::stack(tensors, 1), compute_.dtype().toScalarType());
  }
}

void ClipLoader::AddCaptions(const MicroBatch& samples, const Files& files, Batch& batch) const {
  const Manifest& summary = data_->summary;
  std::vector<at::Tensor> texts;
  std::map<std::string, std::vector<at::Tensor>> others;
  for (size_t i = 0; i < samples.size(); ++i) {
    const Sample& sample = samples[i];
    const Dataset& dataset = data_->datasets[sample.dataset];
    const SafetensorsFile file = sample.empty_caption
                                     ? SafetensorsFile(dataset.folder / dataset.manifest.empty_text)
                                     : files[i];
    const std::string suffix =
        sample.empty_caption || sample.caption == 0 ? "" : c10::str(".", sample.caption);
    texts.push_back(PaddedText(file, "text" + suffix, summary.text_tokens, summary.text_dim));
    batch.lengths["text"].push_back(file.Find("text" + suffix).shape[0]);
    for (const std::string& name : summary.caption_tensors) {
      batch.lengths[name].push_back(others[name].emplace_back(file.Read(name + suffix)).size(0));
    }
  }
  const at::ScalarType dtype = compute_.dtype().toScalarType();
  batch.whole_tensors["text"] = ForUpload(at::stack(texts), dtype);
  for (const auto& [name, tensors] : others) {
    batch.whole_tensors[name] = ForUpload(at::pad_sequence(tensors, /*batch_first=*/true), dtype);
  }
}

at::Tensor ClipLoader::ForUpload(const at::Tensor& tensor, at::ScalarType dtype) const {
  if (compute_.device().is_cpu()) return tensor.to(dtype);
  // Pinning memory creates a CUDA context on the thread's current GPU, which defaults to GPU 0.
  const c10::DeviceGuard guard(compute_.device());
  return at::empty(tensor.sizes(), at::dtype(dtype).pinned_memory(true)).copy_(tensor);
}

}  // namespace dsv::trainer
