#include "worker/engine/runner.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <c10/core/AutogradState.h>
#include <torch/autograd.h>

namespace dsv::trainer {
namespace {

// A new start for autograd's graph, in which a gradient collects.
at::Tensor Leaf(const at::Tensor& tensor) { return tensor.detach().requires_grad_(); }

at::Tensor TakeGradient(const at::Tensor& leaf) { return std::move(leaf.mutable_grad()); }

}  // namespace

Runner::Runner(const model::Wan& model, model::WeightStore& weights, JobAttention& attention,
               std::function<void()> on_block)
    : model_(model), weights_(weights), attention_(attention), on_block_(std::move(on_block)) {}

at::Tensor Runner::Predict(const ModelInputs& inputs) {
  const at::NoGradGuard no_grad;
  weights_.BeginPass(/*training=*/false);
  at::Tensor flow = Run(inputs, {});
  weights_.EndPass();
  conditioning_ = {};
  return flow;
}

at::Tensor Runner::Forward(const ModelInputs& inputs, ActivationCheckpointing checkpointing) {
  weights_.BeginPass(/*training=*/true);
  return Run(inputs, checkpointing);
}

at::Tensor Runner::Run(const ModelInputs& inputs, ActivationCheckpointing checkpointing) {
  const at::Tensor time = model_.EmbedTime(inputs.sigma);
  conditioning_ = {.modulation = Cut(model_.Modulation(time)),
                   .text = Cut(model_.EmbedText(inputs.text)),
                   .rotation = LocalRotation(inputs)};
  at::Tensor x = model_.EmbedPatches(inputs.patches);
  if (x.requires_grad()) embedded_patches_ = x;

  const int64_t blocks = model_.shape().blocks;
  for (int64_t block = 0; block < blocks; ++block) {
    Enter(block, model::Direction::kForward);
    const bool keep = block >= blocks - checkpointing.kept_blocks;
    x = BlockForward(block, x, inputs.grid, keep);
    if (tapes_.size() > 1 && tapes_[block - 1].offloaded) tapes_[block - 1].offloaded->Release();
    if (!keep && block < checkpointing.offloaded_blocks) tapes_[block].Offload();
  }
  if (at::GradMode::is_enabled()) x = head_input_ = Leaf(x);
  return model_.Head(x, Cut(time));
}

at::Tensor Runner::BlockForward(int64_t index, const at::Tensor& x, const sparsity::TokenGrid& grid,
                                bool keep) {
  const model::Block& block = model_.blocks()[index];
  const bool training = at::GradMode::is_enabled();
  // The text is short, so its graph is always kept.
  BlockTape tape{.input = Leaf(x), .text = block.EncodeText(conditioning_)};

  const at::AutoGradMode grad_mode(keep);
  tape.projected = block.BeforeAttention(tape.input, conditioning_);
  {
    const at::NoGradGuard no_grad;
    const auto& [query, key, value] = tape.projected;
    tape.attention =
        attention_.Forward(index, query.detach(), key.detach(), value.detach(), {grid});
  }
  if (!keep) tape.projected = {};
  tape.attended = Leaf(tape.attention.output);
  at::Tensor output = block.AfterAttention(tape.input, tape.attended, tape.text, conditioning_,
                                           model::OutputUse::kValue);
  if (keep) tape.output = output;
  if (training) tapes_.push_back(std::move(tape));
  return output;
}

void Runner::BlockTape::Offload() {
  offloaded.emplace(std::vector{input.detach(), attention.output});
  input.reset();
  attended.reset();
  attention.output.reset();
}

void Runner::BlockTape::Reload() {
  const std::vector<at::Tensor> tensors = offloaded->Take();
  input = Leaf(tensors[0]);
  attention.output = tensors[1];
  attended = Leaf(attention.output);
}

void Runner::Backward(const at::Tensor& loss) {
  // The graphs are many and small, and handing each to the device's own thread is slow.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  loss.backward();
  at::Tensor gradient = TakeGradient(std::exchange(head_input_, {}));
  for (int64_t block = model_.shape().blocks - 1; block >= 0; --block) {
    Enter(block, model::Direction::kBackward);
    if (tapes_[block].offloaded) tapes_[block].Reload();
    if (block > 0 && tapes_[block - 1].offloaded) tapes_[block - 1].offloaded->Prefetch();
    gradient = BlockBackward(block, std::move(tapes_[block]), std::move(gradient));
  }
  tapes_.clear();

  if (embedded_patches_.defined()) {
    std::vector<at::Tensor> embeddings = {std::exchange(embedded_patches_, {})};
    std::vector<at::Tensor> gradients = {gradient};
    for (const auto& [embedding, leaf] : cuts_) {
      // A rank without tokens never reads the text.
      if (!leaf.grad().defined()) continue;
      embeddings.push_back(embedding);
      gradients.push_back(leaf.grad());
    }
    torch::autograd::backward(embeddings, gradients);
  }
  cuts_.clear();
  conditioning_ = {};
  weights_.EndPass();
}

at::Tensor Runner::BlockBackward(int64_t index, BlockTape tape, at::Tensor gradient) {
  const model::Block& block = model_.blocks()[index];
  const bool recompute = !tape.output.defined();
  if (recompute) {
    tape.output = block.AfterAttention(tape.input, tape.attended, tape.text, conditioning_,
                                       model::OutputUse::kGraphOnly);
  }
  std::exchange(tape.output, {}).backward(std::exchange(gradient, {}));

  if (recompute) tape.projected = block.BeforeAttention(tape.input, conditioning_);
  const auto& [query, key, value] = tape.projected;
  attention::InputGradients gradients;
  {
    const at::NoGradGuard no_grad;
    gradients = attention_.Backward(tape.attention, query.detach(), key.detach(), value.detach(),
                                    TakeGradient(tape.attended));
  }
  torch::autograd::backward({query, key, value}, {gradients.query, gradients.key, gradients.value});
  return TakeGradient(tape.input);
}

void Runner::Idle(bool training) {
  const int64_t blocks = model_.shape().blocks;
  weights_.BeginPass(training);
  for (int64_t block = 0; block < blocks; ++block) Enter(block, model::Direction::kForward);
  if (training) {
    for (int64_t block = blocks - 1; block >= 0; --block) Enter(block, model::Direction::kBackward);
  }
  weights_.EndPass();
}

// Many graphs read an embedding, so their gradients collect in a leaf and go back through it once.
at::Tensor Runner::Cut(const at::Tensor& embedding) {
  if (!at::GradMode::is_enabled()) return embedding;
  return cuts_.emplace_back(embedding, Leaf(embedding)).second;
}

const at::Tensor& Runner::LocalRotation(const ModelInputs& inputs) {
  const attention::TokenRange range = attention_.LocalTokens(inputs.grid.tokens());
  // Enough for a usual set of buckets, while a clip of every size cannot fill the device.
  constexpr size_t kMaxRotations = 16;
  if (rotations_.size() > kMaxRotations) rotations_.clear();
  at::Tensor& rotation = rotations_[{inputs.grid, range}];
  if (!rotation.defined()) {
    const at::Tensor positions =
        sparsity::TokenPositions(inputs.grid).slice(0, range.begin, range.end);
    rotation = model::Rotation(positions.to(inputs.patches.device()), model_.shape().head_dim)
                   .to(at::toOpMathType(inputs.patches.scalar_type()));
  }
  return rotation;
}

void Runner::Enter(int64_t block, model::Direction direction) {
  on_block_();
  weights_.EnterBlock(block, direction);
}

}  // namespace dsv::trainer
