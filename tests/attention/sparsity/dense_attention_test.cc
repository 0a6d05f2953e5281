#include "attention/sparsity/dense_attention.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <cmath>

namespace dsv::sparsity {
namespace {

// The first clip's last keys are all padding, and the second's are padding here and there.
void CompareWithSoftmax(const at::TensorOptions& options, int64_t queries, int64_t masked_keys) {
  SCOPED_TRACE(testing::Message() << queries << " queries, " << masked_keys << " masked keys");
  constexpr int64_t kKeys = 1100;
  at::manual_seed(1);
  const auto rows = [&](int64_t tokens) {
    return at::randn({2, tokens, 2, 128}, options).transpose(1, 2);
  };
  const std::vector<at::Tensor> inputs = {rows(queries), rows(kKeys), rows(kKeys)};
  const at::Tensor upstream = rows(queries);
  const at::Tensor index = at::arange(masked_keys, options.device());
  const at::Tensor mask = at::stack({index < 0, index % 3 != 1});

  DenseState state;
  if (masked_keys > 0) state.key_bias = KeyBias(mask, inputs[1]);
  const at::Tensor output = DenseAttention(inputs[0], inputs[1], inputs[2], state);
  const kernels::AttentionGradients gradients =
      DenseAttentionBackward(upstream, inputs[0], inputs[1], inputs[2], output, state);
  EXPECT_EQ(state.bias_of_last_keys.defined(), masked_keys > 0 && queries <= kKeys / 8);
  // Captions come in many lengths, so their few queries must get the kernel that needs no plan.
  if (queries <= kKeys / 8) {
    EXPECT_EQ(state.backend, at::SDPBackend::flash_attention);
  }

  std::vector<at::Tensor> exact;
  exact.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    exact.push_back(input.to(at::kDouble).detach().requires_grad_());
  }
  const at::Tensor hidden =
      at::constant_pad_nd(~mask, {kKeys - masked_keys, 0}).view({2, 1, 1, -1});
  const at::Tensor logits = exact[0].matmul(exact[1].mT()) / std::sqrt(128);
  const at::Tensor expected = logits.masked_fill(hidden, -INFINITY).softmax(-1).matmul(exact[2]);
  expected.backward(upstream.to(at::kDouble));
  const double tolerance = options.dtype() == at::kDouble ? 1e-12 : 1e-2;
  for (const auto& [actual, wanted] :
       {std::pair(output, expected.detach()), std::pair(gradients.query, exact[0].grad()),
        std::pair(gradients.key, exact[1].grad()), std::pair(gradients.value, exact[2].grad())}) {
    EXPECT_EQ(actual.dtype(), options.dtype());
    EXPECT_LT(((actual - wanted).norm() / wanted.norm()).item<double>(), tolerance);
  }
}

void CompareEveryPath(const at::TensorOptions& options) {
  for (const int64_t queries : {1, 128, 200}) {
    for (const int64_t masked_keys : {0, 301}) CompareWithSoftmax(options, queries, masked_keys);
  }
}

TEST(DenseAttention, FewOrManyQueriesIgnorePadding) {
  CompareEveryPath(at::kDouble);
  CompareEveryPath(at::kBFloat16);
}

TEST(DenseAttentionOnGpu, FewOrManyQueriesIgnorePadding) {
  if (!at::hasCUDA()) GTEST_SKIP() << "there is no GPU";
  CompareEveryPath(at::device(at::kCUDA).dtype(at::kBFloat16));
}

}  // namespace
}  // namespace dsv::sparsity
