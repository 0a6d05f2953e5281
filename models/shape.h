#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

namespace dsv {

// Every size of one transformer.
struct ModelShape {
  std::string family = "wan";
  int64_t blocks = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t ffn_dim = 0;
  std::array<int64_t, 3> patch = {1, 2, 2};  // Frames, height, width.
  int64_t channels = 16;                     // The video's channels, in input and output.
  int64_t text_dim = 4096;
  // The extra input channels of an image-to-video model, which hold the given frames and a mask.
  int64_t condition_channels = 0;
  // The width of an image encoder's tokens, or 0 if the model takes no such tokens.
  int64_t image_dim = 0;
  // Whether the model cannot run without an image.
  bool image_to_video = false;
  double epsilon = 1e-6;
  // Further sizes, by name, that only this model's family has.
  std::map<std::string, double> own;

  int64_t width() const { return heads * head_dim; }
  int64_t patch_cells() const { return patch[0] * patch[1] * patch[2]; }
  int64_t patch_values() const { return channels * patch_cells(); }
  int64_t own_size(const std::string& name) const {
    return own.contains(name) ? static_cast<int64_t>(own.at(name)) : 0;
  }
  bool operator==(const ModelShape&) const = default;
};

// What a model's inputs are called, in prepared clips and in encoded prompts.
inline constexpr char kTextInput[] = "text";         // [tokens, text_dim]
inline constexpr char kGlyphInput[] = "glyph_text";  // [tokens, width]: a caption's quoted parts
inline constexpr char kConditionInput[] =
    "condition";                                // [condition_channels, frames, rows, columns]
inline constexpr char kImageInput[] = "image";  // [tokens, image_dim]

}  // namespace dsv
