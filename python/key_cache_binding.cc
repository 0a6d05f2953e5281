// One chunk of a key cache as torch.classes.dsv.CachedChunk, for dsv/attention/key_cache.py.
// attention/cache/key_cache.h has the contracts.

#include <ATen/ATen.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "attention/cache/key_cache.h"
#include "python/binding.h"

namespace dsv::attention {
namespace {

class CachedPassClass : public torch::CustomClassHolder {
 public:
  std::vector<at::Tensor> Backward(const at::Tensor& output, const at::Tensor& query,
                                   const at::Tensor& key, const at::Tensor& value,
                                   const at::Tensor& output_gradient) const {
    const PlainModes modes;
    const InputGradients gradients = pass.Backward({query, key, value}, output, output_gradient);
    return {gradients.query, gradients.key, gradients.value};
  }

  CachedPass pass;
};

class CachedChunkClass : public torch::CustomClassHolder {
 public:
  // `video` is the encoded sequence of the whole rollout.
  CachedChunkClass(const std::vector<int64_t>& video, int64_t first_frame, int64_t end_frame,
                   const std::optional<c10::intrusive_ptr<CachedChunkClass>>& previous)
      : video_(previous ? (*previous)->video_ : ToSequence(video).video) {
    const int64_t frame_tokens = video_[0].grid.height * video_[0].grid.width;
    tokens_ = {first_frame * frame_tokens, end_frame * frame_tokens};
    if (previous) previous_blocks_ = (*previous)->blocks_;
    for (const auto& [block, cache] : previous_blocks_) cache->Seal();
  }

  std::vector<int64_t> SegmentFrames() const {
    std::vector<int64_t> frames;
    for (const mask::Segment& segment : video_.SegmentsIn(tokens_)) {
      frames.push_back(segment.grid.frames);
    }
    return frames;
  }

  // From `block` on, the arguments are those of SelfAttention's forward.
  std::tuple<at::Tensor, c10::intrusive_ptr<CachedPassClass>> Forward(
      const c10::IValue& instance, bool stores, int64_t block, const at::Tensor& query,
      const at::Tensor& key, const at::Tensor& value, const std::vector<int64_t>& sizes,
      const std::optional<at::Tensor>& /*global_mask*/,
      const std::optional<at::Tensor>& noise_level, bool observed, bool dense, bool trial,
      const std::optional<c10::intrusive_ptr<CachedPassClass>>& paired,
      const std::vector<int64_t>& same_as) {
    const PlainModes modes;
    CachedCall call = {
        .block = block,
        .options = {.observed = observed, .dense = dense, .trial = trial, .same_as = same_as},
        .paired = paired ? &(*paired)->pass : nullptr,
        .stores = stores};
    if (noise_level) {
      call.noise_levels = LevelsOfSegments(*noise_level, ToSequence(sizes).video, query.size(0));
    }
    auto record = c10::make_intrusive<CachedPassClass>();
    at::Tensor output =
        CacheOf(block, key).Forward(AttentionOf(instance), {query, key, value}, call, record->pass);
    return {std::move(output), std::move(record)};
  }

 private:
  // Each block's cache moves on at its first pass, so a window that rolls holds two copies of only
  // one block's keys at a time.
  KeyCache& CacheOf(int64_t block, const at::Tensor& key) {
    if (!blocks_.contains(block)) {
      const auto previous = previous_blocks_.find(block);
      const bool found = previous != previous_blocks_.end();
      blocks_.emplace(block, std::make_shared<KeyCache>(
                                 video_, tokens_, found ? previous->second.get() : nullptr, key));
      previous_blocks_.erase(block);
    }
    return *blocks_.at(block);
  }

  mask::Mask video_;
  TokenRange tokens_;
  std::map<int64_t, std::shared_ptr<KeyCache>> blocks_;
  std::map<int64_t, std::shared_ptr<KeyCache>> previous_blocks_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.class_<CachedPassClass>("CachedPass").def("backward", &CachedPassClass::Backward);
  library.class_<CachedChunkClass>("CachedChunk")
      .def(torch::init<std::vector<int64_t>, int64_t, int64_t,
                       std::optional<c10::intrusive_ptr<CachedChunkClass>>>())
      .def("segment_frames", &CachedChunkClass::SegmentFrames)
      .def("forward", &CachedChunkClass::Forward);
}

}  // namespace dsv::attention
