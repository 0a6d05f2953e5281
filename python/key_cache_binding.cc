// Exposes one chunk of a key cache to dsv/attention/key_cache.py, as torch.classes.dsv.CachedChunk.
// attention/cache/key_cache.h describes the cache.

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
  // `video` is the result of TokenSequence.encode for the whole video.
  CachedChunkClass(const std::vector<int64_t>& video, int64_t first_frame, int64_t end_frame,
                   const std::optional<c10::intrusive_ptr<CachedChunkClass>>& previous)
      : video_(previous ? (*previous)->video_ : ToSequence(video).video) {
    const int64_t frame_tokens = video_[0].grid.height * video_[0].grid.width;
    tokens_ = {first_frame * frame_tokens, end_frame * frame_tokens};
    if (previous) from_previous_ = (*previous)->for_next_;
  }

  std::vector<int64_t> SegmentFrames() const {
    std::vector<int64_t> frames;
    for (const mask::Segment& segment : video_.SegmentsIn(tokens_)) {
      frames.push_back(segment.grid.frames);
    }
    return frames;
  }

  // `block` and the later arguments are the same as in SelfAttentionClass::Forward, in binding.cc.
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
  using Caches = std::map<int64_t, std::shared_ptr<KeyCache>>;  // By block.

  // A block's cache is made at the block's first pass over the chunk. When the sliding window
  // moves, the old and the new buffers are therefore in memory together for only one block at a
  // time.
  KeyCache& CacheOf(int64_t block, const at::Tensor& key) {
    if (!caches_.contains(block)) {
      auto cache = std::make_shared<KeyCache>(video_, tokens_, (*from_previous_)[block].get(), key);
      from_previous_->erase(block);
      (*for_next_)[block] = caches_[block] = std::move(cache);
    }
    return *caches_.at(block);
  }

  mask::Mask video_;
  TokenRange tokens_;
  Caches caches_;
  // These hold the caches that one chunk has made and the next chunk has not yet taken over. Both
  // chunks point to the same map, so the next chunk may be created before this one has made a pass.
  std::shared_ptr<Caches> from_previous_ = std::make_shared<Caches>();
  std::shared_ptr<Caches> for_next_ = std::make_shared<Caches>();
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
