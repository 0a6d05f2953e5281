// One Wan transformer block, as the parts before and after its self-attention.

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "models/layers.h"
#include "models/parameters.h"
#include "models/presets.h"

namespace dsv::model {

// What every block of a pass shares.
struct Conditioning {
  at::Tensor modulation;  // [6, batch, width]: shift, scale and gate, for attention and the MLP
  at::Tensor text;        // [batch, text tokens, width]
  at::Tensor rotation;    // [local tokens, head_dim / 2, 2]
};

// Each is [batch, tokens, heads, head_dim].
struct AttentionInputs {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

// Each is [batch, heads, text tokens, head_dim].
struct TextMemory {
  at::Tensor key;
  at::Tensor value;
};

// `x` is [batch, local tokens, width] throughout, and may hold no tokens.
class Block {
 public:
  Block(const ModelShape& shape, int64_t index, LoraOptions lora, Parameters& parameters);

  TextMemory EncodeText(const Conditioning& conditioning) const;
  AttentionInputs BeforeAttention(const at::Tensor& x, const Conditioning& conditioning) const;
  // The block's output, given its self-attention's.
  at::Tensor AfterAttention(const at::Tensor& x, const at::Tensor& attended, const TextMemory& text,
                            const Conditioning& conditioning, OutputUse use) const;

 private:
  struct Attention {
    Linear query, key, value, output;
    const Parameter* query_norm = nullptr;
    const Parameter* key_norm = nullptr;
  };

  Attention AddAttention(LayerFactory& layers, const std::string& name) const;
  std::vector<at::Tensor> ModulationRows(const Conditioning& conditioning) const;
  at::Tensor SplitHeads(const at::Tensor& x) const;
  at::Tensor NormedHeads(const at::Tensor& x, const Parameter& norm,
                         const at::Tensor& rotation = {}) const;
  at::Tensor CrossAttention(const at::Tensor& x, const TextMemory& text) const;

  ModelShape shape_;
  const Parameter* table_;
  Attention self_;
  const Parameter* cross_norm_weight_;
  const Parameter* cross_norm_bias_;
  Attention cross_;
  Linear mlp_up_;
  Linear mlp_down_;
};

}  // namespace dsv::model
