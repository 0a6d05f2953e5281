#include "models/derivative.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <memory>
#include <utility>

namespace dsv::model {
namespace {

class DerivativeNode : public torch::autograd::Node {
 public:
  explicit DerivativeNode(Derivative derivative) : derivative_(std::move(derivative)) {}

  void release_variables() override { derivative_ = nullptr; }

 private:
  Tensors apply(Tensors&& gradients) override { return derivative_(gradients); }

  Derivative derivative_;
};

}  // namespace

void Record(const Tensors& inputs, bool learns, const Tensors& outputs, Derivative derivative) {
  if (!at::GradMode::is_enabled()) return;
  if (!learns && !torch::autograd::any_variable_requires_grad(inputs)) return;
  const std::shared_ptr<torch::autograd::Node> node(new DerivativeNode(std::move(derivative)),
                                                    torch::autograd::deleteNode);
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(outputs, node);
}

at::Tensor Placeholder(at::IntArrayRef sizes, const at::TensorOptions& options) {
  return at::empty_strided(sizes, std::vector<int64_t>(sizes.size(), 0), options);
}

}  // namespace dsv::model
