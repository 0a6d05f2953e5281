#include "common/job/sample_size.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <string>
#include <utility>

#include "common/job/job_key.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

constexpr int64_t kLongestSide = 8192;

absl::StatusOr<ClipShape> ParseSize(const std::string& text) {
  const std::string plain = absl::StrReplaceAll(text, {{"X", "x"}, {"×", "x"}, {"*", "x"}});
  const std::pair<std::string, std::string> sides = absl::StrSplit(plain, absl::MaxSplits('x', 1));
  const auto parse = [](const std::string& side, int64_t& pixels) {
    return absl::SimpleAtoi(side, &pixels) && pixels >= 1 && pixels <= kLongestSide;
  };
  if (ClipShape size; parse(sides.first, size.width) && parse(sides.second, size.height)) {
    return size;
  }
  return Invalid("samples.size is ", QuoteValue(text),
                 "; allowed: WIDTHxHEIGHT, such as 832x480, with sides up to ", kLongestSide);
}

// Converts pixels to latent cells along one axis. The first cell covers `first` pixels, and each
// later cell covers `stride`.
absl::StatusOr<int64_t> Cells(const char* what, int64_t pixels, int64_t first, int64_t stride,
                              int64_t patch) {
  const int64_t cells = (pixels - first) / stride + 1;
  if (pixels >= first && (pixels - first) % stride == 0 && cells % patch == 0) return cells;
  const int64_t least = first + (patch - 1) * stride;
  const int64_t step = patch * stride;
  return Invalid("the samples' ", what, " is ", pixels, "; allowed for this model: ", least, ", ",
                 least + step, ", ", least + 2 * step, " and so on");
}

}  // namespace

absl::Status CheckSampleSize(const v1::SamplesSpec& samples) {
  return samples.has_size() ? ParseSize(samples.size()).status() : absl::OkStatus();
}

absl::StatusOr<ClipShape> SampleSize(const v1::SamplesSpec& samples, ClipShape typical,
                                     const ClipShape& stride, const std::array<int64_t, 3>& patch) {
  if (samples.has_frames()) {
    // A causal VAE gives the first frame a latent of its own.
    DSV_ASSIGN_OR_RETURN(typical.frames,
                         Cells("number of frames", samples.frames(), 1, stride.frames, patch[0]));
  }
  if (!samples.has_size()) return typical;
  DSV_ASSIGN_OR_RETURN(const ClipShape pixels, ParseSize(samples.size()));
  DSV_ASSIGN_OR_RETURN(typical.height,
                       Cells("height", pixels.height, stride.height, stride.height, patch[1]));
  DSV_ASSIGN_OR_RETURN(typical.width,
                       Cells("width", pixels.width, stride.width, stride.width, patch[2]));
  return typical;
}

}  // namespace dsv
