#include "worker/engine/runner.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <c10/core/AutogradState.h>
#include <torch/autograd.h>

#include <algorithm>
#include <numeric>

#include "attention/sparsity/device.h"

namespace dsv::trainer {
namespace {

using model::PaddedGlobalTokens;
using model::Tensors;

// Returns `tensor` as the leaf of a new autograd graph, so that backward() fills the leaf's grad().
at::Tensor Leaf(const at::Tensor& tensor) { return tensor.detach().requires_grad_(); }

Tensors Leaves(Tensors tensors) {
  for (at::Tensor& tensor : tensors) tensor = Leaf(tensor);
  return tensors;
}

bool Learns(const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

at::Tensor TakeGradient(const at::Tensor& leaf) {
  return Learns(leaf) ? std::move(leaf.mutable_grad()) : at::Tensor();
}

Tensors TakeGradients(Tensors leaves) {
  for (at::Tensor& leaf : leaves) leaf = TakeGradient(leaf);
  return leaves;
}

// Backpropagates `gradients` from `outputs`, skipping any output whose gradient is undefined. A
// gradient is undefined if nothing used the output, for example on a rank that has no tokens.
void BackwardFrom(Tensors outputs, Tensors gradients) {
  for (size_t i = outputs.size(); i-- > 0;) {
    if (Learns(outputs[i]) && gradients[i].defined()) continue;
    outputs.erase(outputs.begin() + i);
    gradients.erase(gradients.begin() + i);
  }
  if (!outputs.empty()) torch::autograd::backward(outputs, gradients);
}

}  // namespace

Runner::Runner(const model::Model& model, ShardedWeights& weights, JobAttention& attention,
               const Mesh& mesh, const at::TensorOptions& compute, std::function<void()> on_block)
    : model_(model),
      weights_(weights),
      attention_(attention),
      tensor_peers_(mesh.tensor.size()),
      serves_weights_(mesh.GroupsShareWeights()),
      compute_(compute),
      on_block_(std::move(on_block)) {
  std::iota(tensor_peers_.begin(), tensor_peers_.end(), mesh.context.rank() - mesh.tensor.rank());
}

attention::TokenRange Runner::VideoTokens(const sparsity::TokenGrid& grid,
                                          const model::Lengths& lengths) const {
  const auto [begin, end] =
      attention_.LocalTokens(grid.tokens() + PaddedGlobalTokens(model_.GlobalTokens(lengths)));
  return {std::min(begin, grid.tokens()), std::min(end, grid.tokens())};
}

Placement Runner::Place(const sparsity::TokenGrid& grid, const model::Lengths& lengths,
                        std::vector<double> sigmas) {
  const attention::TokenRange video = VideoTokens(grid, lengths);
  const std::vector<int64_t> counts = model_.GlobalTokens(lengths);
  std::vector<attention::TokenRange> peers_video;
  int64_t most_global = 0;
  for (const int peer : tensor_peers_) {
    const attention::TokenRange held =
        attention_.TokensOfRank(grid.tokens() + PaddedGlobalTokens(counts), peer);
    peers_video.push_back(held.Intersect({0, grid.tokens()}));
    most_global = std::max(most_global, held.size() - peers_video.back().size());
  }

  // One RoPE table is cached per clip size, and most data sets have fewer than kMaxTables sizes.
  // The limit keeps the cache from filling the GPU's memory when a data set has many more.
  constexpr size_t kMaxTables = 16;
  if (positions_.size() > kMaxTables) positions_.clear();
  model::Positions& known = positions_[{grid, peers_video}];
  if (!known.rotation.defined()) {
    const at::Tensor all_cells = sparsity::TokenPositions(grid);
    const at::Tensor cells = all_cells.slice(0, video.begin, video.end);
    known.rotation = model_.Rotation(cells.to(compute_.device()))
                         .to(at::toOpMathType(compute_.dtype().toScalarType()));
    known.first_frame = (cells.select(1, 0) == 0).nonzero().flatten().to(compute_.device());
    for (const auto [begin, end] : peers_video) {
      const at::Tensor frames = all_cells.slice(0, begin, end).select(1, 0);
      known.padded.video = std::max(known.padded.video, end - begin);
      known.padded.first_frame =
          std::max(known.padded.first_frame, (frames == 0).sum().item<int64_t>());
    }
  }

  Placement placement{{.video = grid,
                       .global_tokens = PaddedGlobalTokens(counts),
                       .noise_levels = std::move(sigmas)},
                      video,
                      known};
  const auto [begin, end] = attention_.LocalTokens(placement.sequence.tokens());
  placement.positions.global_begin = begin - video.begin;
  placement.positions.global_end = end - video.end;
  placement.positions.padded.global = most_global;
  if (std::ranges::count(counts, PaddedGlobalTokens(counts)) < std::ssize(counts)) {
    const at::Tensor ends = sparsity::Upload(counts, compute_.device());
    placement.sequence.global_mask =
        at::arange(PaddedGlobalTokens(counts), ends.options()) < ends.unsqueeze(1);
  }
  return placement;
}

at::Tensor Runner::Predict(const model::Inputs& inputs, const Placement& placement,
                           const attention::CallOptions& call, Selections* selections) {
  const at::NoGradGuard no_grad;
  weights_.BeginPass(/*training=*/false);
  selections_ = selections;
  if (selections != nullptr) selections->resize(model_.shape().blocks);
  at::Tensor flow = Run(inputs, placement, {}, call);
  selections_ = nullptr;
  weights_.EndPass();
  shared_.clear();
  return flow;
}

at::Tensor Runner::Forward(const model::Inputs& inputs, const Placement& placement,
                           const planner::MemoryPlan& plan, const attention::CallOptions& call) {
  weights_.BeginPass(/*training=*/true);
  return Run(inputs, placement, plan, call);
}

at::Tensor Runner::Run(const model::Inputs& inputs, const Placement& placement,
                       const planner::MemoryPlan& plan, const attention::CallOptions& call) {
  placement_ = placement;
  embedded_ = model_.Embed(inputs, placement.positions);
  Tensors streams = embedded_.streams;
  shared_ = embedded_.shared;
  for (at::Tensor& tensor : shared_) tensor = Learns(tensor) ? Leaf(tensor) : tensor;
  for (at::Tensor& tensor : embedded_.streams) tensor = Learns(tensor) ? tensor : at::Tensor();

  const int64_t blocks = model_.shape().blocks;
  for (int64_t block = 0; block < blocks; ++block) {
    Enter(block, Direction::kForward);
    const bool keep = block >= blocks - plan.kept_blocks;
    streams = BlockForward(block, streams, keep, call);
    if (tapes_.size() > 1 && tapes_[block - 1].offloaded) tapes_[block - 1].offloaded->Release();
    if (!keep && block < plan.offloaded_blocks) tapes_[block].Offload();
  }
  if (at::GradMode::is_enabled()) streams = head_inputs_ = Leaves(streams);
  return model_.Head({streams, shared_}, placement.positions);
}

Tensors Runner::BlockForward(int64_t index, const Tensors& streams, bool keep,
                             attention::CallOptions call) {
  const bool training = at::GradMode::is_enabled();
  BlockTape tape{.inputs = Leaves(streams)};
  const model::Activations x = {tape.inputs, shared_};

  const at::AutoGradMode grad_mode(keep);
  tape.projected = model_.BeforeAttention(index, x, placement_.positions);
  {
    const at::NoGradGuard no_grad;
    const auto& [query, key, value, residuals] = tape.projected;
    if (selections_ != nullptr) call.paired = (*selections_)[index];
    tape.attention = attention_.Forward(index, query.detach(), key.detach(), value.detach(),
                                        placement_.sequence, call);
    if (selections_ != nullptr) (*selections_)[index] = tape.attention.kept;
  }
  if (!keep) tape.projected = {};
  tape.attended = Leaf(tape.attention.output);
  Tensors outputs = model_.AfterAttention(index, x, tape.attended, placement_.positions,
                                          model::OutputUse::kValue);
  if (keep) tape.outputs = outputs;
  if (training) tapes_.push_back(std::move(tape));
  return outputs;
}

void Runner::BlockTape::Offload() {
  Tensors tensors = std::exchange(inputs, {});
  for (at::Tensor& tensor : tensors) tensor = tensor.detach();
  tensors.push_back(std::exchange(attention.output, {}));
  attended.reset();
  offloaded.emplace(std::move(tensors));
}

void Runner::BlockTape::Reload() {
  Tensors tensors = offloaded->Take();
  offloaded.reset();
  attention.output = tensors.back();
  attended = Leaf(attention.output);
  tensors.pop_back();
  inputs = Leaves(tensors);
}

void Runner::Backward(const at::Tensor& loss) {
  // Run autograd on this thread. Each block has two small autograd graphs, and handing every graph
  // to autograd's worker thread would be slow.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  loss.backward();
  Tensors gradients = TakeGradients(std::exchange(head_inputs_, {}));
  for (int64_t block = model_.shape().blocks - 1; block >= 0; --block) {
    if (tapes_[block].offloaded) tapes_[block].Reload();
    Enter(block, Direction::kBackward);
    if (block > 0 && tapes_[block - 1].offloaded) tapes_[block - 1].offloaded->Prefetch();
    gradients = BlockBackward(block, std::move(tapes_[block]), std::move(gradients));
  }
  tapes_.clear();

  auto [embeddings, shared] = std::exchange(embedded_, {});
  std::ranges::copy(shared, std::back_inserter(embeddings));
  std::ranges::copy(TakeGradients(std::exchange(shared_, {})), std::back_inserter(gradients));
  BackwardFrom(std::move(embeddings), std::move(gradients));
  weights_.EndPass();
}

Tensors Runner::BlockBackward(int64_t index, BlockTape tape, Tensors gradients) {
  const model::Activations x = {tape.inputs, shared_};
  const bool recompute = tape.outputs.empty();
  if (recompute) {
    tape.outputs = model_.AfterAttention(index, x, tape.attended, placement_.positions,
                                         model::OutputUse::kGraphOnly);
  }
  BackwardFrom(std::exchange(tape.outputs, {}), std::exchange(gradients, {}));

  if (recompute) tape.projected = model_.BeforeAttention(index, x, placement_.positions);
  const auto& [query, key, value, residuals] = tape.projected;
  attention::InputGradients of;
  {
    const at::NoGradGuard no_grad;
    of = attention_.Backward(tape.attention, query.detach(), key.detach(), value.detach(),
                             TakeGradient(tape.attended));
  }
  Tensors outputs = residuals;
  outputs.insert(outputs.end(), {query, key, value});
  gradients = TakeGradients(tape.inputs);
  gradients.insert(gradients.end(), {of.query, of.key, of.value});
  BackwardFrom(std::move(outputs), std::move(gradients));
  return TakeGradients(tape.inputs);
}

void Runner::Idle(bool training) {
  const int64_t blocks = model_.shape().blocks;
  if (!serves_weights_) {
    for (int64_t mark = 0; mark < (training ? 2 : 1) * blocks; ++mark) on_block_();
    return;
  }
  weights_.BeginPass(training);
  for (int64_t block = 0; block < blocks; ++block) Enter(block, Direction::kForward);
  if (training) {
    for (int64_t block = blocks - 1; block >= 0; --block) Enter(block, Direction::kBackward);
  }
  weights_.EndPass();
}

void Runner::Enter(int64_t block, Direction direction) {
  on_block_();
  weights_.EnterBlock(block, direction);
}

}  // namespace dsv::trainer
