// Describes a family of models, such as Wan in all its sizes, without running one: its sizes, its
// tensors' names, its costs and its sampler. It needs neither LibTorch nor protobuf.

#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "models/shape.h"

namespace dsv {

class JsonField;

struct Preset {
  std::string name;
  ModelShape shape;
  // The patch size for data in pixels. It is larger because no VAE has shrunk the video.
  std::optional<std::array<int64_t, 3>> pixel_patch;
};

// A linear layer of a block that a LoRA may adapt.
struct BlockLayer {
  std::string name;   // Within the block, as in diffusers.
  std::string group;  // The name by which `lora.layers` selects it together with similar layers.
  int64_t inputs = 0;
  int64_t outputs = 0;
  // Other programs load a LoRA only if it has all of this layer's group or none.
  bool inseparable = false;
};

// A model's compute and memory costs. The coordinator, the planner and the trainer use them to
// predict memory and step time.
struct ModelProfile {
  int64_t block_parameters = 0;
  int64_t other_parameters = 0;
  int64_t precise_parameters = 0;  // How many of `other_parameters` are used in fp32.
  // The multiply-adds of one block for one token, not counting self-attention itself.
  double multiply_adds = 0;
  // The number of activations, each as wide as the model, that a block saves for its backward pass
  // before and after its self-attention. The part after it also saves the MLP's hidden layer.
  int before_attention = 0;
  int after_attention = 0;
  // The number of all-gather and reduce-scatter pairs that tensor parallelism needs in one block.
  // One pair surrounds self-attention, and the others come after it.
  int tensor_exchanges = 0;
  // The usual number of text and image tokens that join the video's in self-attention.
  int64_t global_tokens = 0;
};

// The settings with which a model's authors train it and sample from it.
struct Recipe {
  std::string sampler = "euler";
  double shift = 1;
  // Whether to ignore the timestep shift in the diffusers pipeline's scheduler, because it is known
  // to differ from the authors' shift.
  bool overrides_scheduler = false;
  std::optional<double> training_shift;  // It defaults to `shift`.
  double guidance = 5;
  std::optional<double> low_noise_guidance;  // It defaults to `guidance`.
  std::string negative_prompt;
  double expert_boundary = 0;
  // Whether the model can continue a video from a first frame that is given without noise.
  bool takes_first_frame = false;
};

// Where a file may hold one of a model's tensors.
struct StoredName {
  std::string name;
  // The stored tensor's rows are cut into `parts` equal parts. The model's tensor is the parts that
  // `taken` lists, in that order.
  int64_t parts = 1;
  std::vector<int64_t> taken = {0};
};

// One of the files that a LoRA is written as.
struct LoraFormat {
  // The program that the file is for, or empty for diffusers. ComfyUI reads a family's last format.
  std::string reader;
  // Gives the format's name for the parameter that diffusers calls `name`. Parameters that get the
  // same name are fused.
  std::function<StoredName(const std::string& name)> key;
};

// The shape of the tensor that diffusers calls `name`; empty if there is none.
using TensorShapes = std::function<std::vector<int64_t>(const std::string& name)>;

// Methods that parse a configuration or tensors throw JsonError, with a message for the user.
class Family {
 public:
  virtual ~Family() = default;

  virtual std::string name() const = 0;
  // These return the `_class_name` in diffusers' config.json, and in the authors' own config.json.
  virtual std::string diffusers_class() const = 0;
  virtual std::string original_class() const = 0;
  // The first preset supplies any size that a job does not set.
  virtual std::vector<Preset> Presets() const = 0;
  // Recomputes the sizes specific to this family, after a job or its data has changed the others.
  virtual ModelShape Completed(ModelShape shape) const { return shape; }

  virtual ModelShape FromConfig(const JsonField& config) const = 0;
  virtual std::string ToConfig(const ModelShape& shape) const = 0;
  // Infers the shape from a file's tensors, or returns nothing if they are another family's.
  // `heads` is 0 unless a configuration gives it.
  virtual std::optional<ModelShape> FromTensors(const TensorShapes& shapes,
                                                int64_t heads) const = 0;
  // The other names that files use for the tensor that diffusers calls `name`. The first is the
  // name in the makers' own files, which ComfyUI loads.
  virtual std::vector<StoredName> OtherNames(const std::string& name) const = 0;
  virtual std::vector<LoraFormat> LoraFormats() const = 0;

  virtual std::vector<BlockLayer> Layers(const ModelShape& shape) const = 0;
  virtual ModelProfile Profile(const ModelShape& shape) const = 0;
  virtual Recipe RecipeFor(const ModelShape& shape, bool two_experts) const = 0;
  // Returns the names of the inputs, besides the video, that the model needs.
  virtual std::vector<std::string> Inputs(const ModelShape& shape) const = 0;
  // Whether a clip's first frame may have a noise level of its own.
  virtual bool MayKeepFirstFrame(const ModelShape& /*shape*/) const { return false; }
};

const Family& WanFamily();
const Family& HunyuanVideoFamily();
const std::vector<const Family*>& Families();
const Family* FindFamily(std::string_view name);  // Null if there is none.
const Family& FamilyOf(const ModelShape& shape);

int64_t CountParameters(const ModelShape& shape);

// Returns the layers that `choices` name, or all layers if `choices` is empty. A choice is a
// group's name, a layer's name or a suffix of a layer's name.
absl::StatusOr<std::vector<BlockLayer>> ChooseLayers(const ModelShape& shape,
                                                     const std::vector<std::string>& choices);

}  // namespace dsv
