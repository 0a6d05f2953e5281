#include "attention/sparsity/selecting/predictor.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/OpMathType.h>

#include <cmath>

namespace dsv::sparsity {
namespace {

constexpr int64_t kQuerySide = 0;
constexpr int64_t kKeySide = 1;

// Queries and keys start with the same random orthonormal projection, so the initial predicted
// logit is the true dot product restricted to a random subspace.
at::Tensor InitialWeight(const Options& options) {
  const int64_t dim = options.head_dim;
  const int64_t rank = std::min(dim, Predictor::kRank);
  const at::Tensor noise = at::randn({options.blocks, 1, options.heads, dim, rank},
                                     at::detail::createCPUGenerator(options.seed), at::kDouble);
  return at::constant_pad_nd(std::get<0>(at::linalg_qr(noise)), {0, Predictor::kRank - rank})
      .repeat({1, 2, 1, 1, 1});
}

// Each query's loss. `value` may be undefined if the caller did not ask for it. The loss functions
// below receive the queries in two forms: `folded` @ keys^T gives the predicted logits, and
// `scaled` @ keys^T gives the exact logits.
struct Loss {
  at::Tensor value;
  // The gradient of the loss with respect to `folded`.
  at::Tensor gradient;
};

// Returns softmax(queries @ keys^T) @ keys, which is each query's attention-weighted mean key.
at::Tensor ExpectedKeys(const at::Tensor& queries, const at::Tensor& keys) {
  // With few queries and many keys, FlashAttention is the only fused kernel in ATen that keeps the
  // GPU busy, because it splits the keys between thread blocks.
  if (keys.is_cuda() && keys.scalar_type() == at::kBFloat16 && keys.size(3) % 8 == 0 &&
      keys.size(3) <= 256 && keys.stride(3) == 1) {
    return std::get<0>(at::_scaled_dot_product_flash_attention(
        queries, keys, keys, /*dropout_p=*/0, /*is_causal=*/false, /*return_debug_mask=*/false,
        /*scale=*/1.0));
  }
  return HeadMatmul(HeadMatmul(queries, keys.mT()).softmax(-1), keys);
}

Loss CrossEntropy(const at::Tensor& folded, const at::Tensor& scaled, const at::Tensor& keys,
                  bool want_value) {
  const at::ScalarType type = at::toOpMathType(keys.scalar_type());
  const at::Tensor queries = at::cat({folded, scaled}, 2);
  const auto expected = ExpectedKeys(queries, keys).to(type).chunk(2, 2);
  Loss loss{.gradient = expected[0] - expected[1]};
  if (want_value) {
    const auto logs = HeadMatmul(queries, keys.mT()).log_softmax(-1, type).chunk(2, 2);
    loss.value = (logs[1].exp() * (logs[1] - logs[0])).sum(-1);
  }
  return loss;
}

// The loss is 0.95 (1 - cos(p, e)) + 0.05 (|p| / |e| - 1)^2, where p and e are a query's vectors of
// predicted and exact logits.
Loss Cosine(const at::Tensor& folded, const at::Tensor& scaled, const at::Tensor& keys) {
  constexpr double kAngleShare = 0.95;
  constexpr double kNormShare = 0.05;
  const at::ScalarType type = at::toOpMathType(keys.scalar_type());
  const at::Tensor predicted = HeadMatmul(folded, keys.mT()).to(type);
  const at::Tensor exact = HeadMatmul(scaled, keys.mT()).to(type);
  const at::Tensor predicted_norm = predicted.norm(2, -1, true).clamp_min(1e-12);
  const at::Tensor exact_norm = exact.norm(2, -1, true).clamp_min(1e-12);
  const at::Tensor norms = predicted_norm * exact_norm;
  const at::Tensor cosine = (predicted * exact).sum(-1, true) / norms;
  const at::Tensor excess = predicted_norm / exact_norm - 1;
  const at::Tensor along_predicted =
      kAngleShare * cosine / predicted_norm.square() + 2 * kNormShare * excess / norms;
  const at::Tensor logit_gradient = along_predicted * predicted - kAngleShare / norms * exact;
  return {.value = (kAngleShare * (1 - cosine) + kNormShare * excess.square()).squeeze(-1),
          .gradient = HeadMatmul(logit_gradient.to(keys.scalar_type()), keys).to(type)};
}

}  // namespace

Predictor::Predictor(const Options& options)
    : loss_(options.predictor_loss),
      weight_(InitialWeight(options).to(options.device, at::toOpMathType(options.dtype))),
      rounded_(weight_.to(options.dtype, /*non_blocking=*/false, /*copy=*/true)),
      gradient_(at::zeros_like(weight_)),
      first_moment_(at::zeros_like(weight_)),
      second_moment_(at::zeros_like(weight_)),
      updates_(at::zeros({1}, at::kDouble)) {}

at::Tensor Predictor::Project(const HeadSet& heads, int64_t side, const at::Tensor& rows) const {
  return HeadMatmul(rows,
                    heads.Take(rounded_[heads.block][side]).expand({rows.size(0), -1, -1, -1}));
}

at::Tensor Predictor::ProjectQueries(const HeadSet& heads, const at::Tensor& queries) const {
  return Project(heads, kQuerySide, queries);
}

at::Tensor Predictor::ProjectKeys(const HeadSet& heads, const at::Tensor& keys) const {
  return Project(heads, kKeySide, keys);
}

at::Tensor Predictor::Learn(const HeadSet& heads, const at::Tensor& queries, const at::Tensor& keys,
                            bool want_loss) {
  const at::Tensor query_weight = heads.Take(weight_[heads.block][kQuerySide]);
  const at::Tensor key_weight = heads.Take(weight_[heads.block][kKeySide]);
  const at::Tensor scaled = queries.to(weight_.scalar_type()) / std::sqrt(queries.size(3));
  const at::Tensor projected = scaled.matmul(query_weight);

  // (Q Wq) (K Wk)^T equals (Q Wq Wk^T) K^T. The second form is far cheaper, because it projects
  // only the few queries and not the many keys.
  const at::Tensor folded = projected.matmul(key_weight.mT()).to(keys.scalar_type());
  const at::Tensor exact = scaled.to(keys.scalar_type());
  const Loss loss = loss_ == PredictorLoss::kCosine ? Cosine(folded, exact, keys)
                                                    : CrossEntropy(folded, exact, keys, want_loss);

  const at::Tensor folded_gradient = loss.gradient / queries.size(2);
  const at::Tensor gradient = gradient_[heads.block].narrow(1, heads.heads.front(), heads.size());
  gradient[kQuerySide].add_(scaled.mT().matmul(folded_gradient.matmul(key_weight)).sum(0));
  gradient[kKeySide].add_(folded_gradient.mT().matmul(projected).sum(0));
  return want_loss ? loss.value.mean(-1) : at::Tensor();
}

void Predictor::Update(double rate) {
  constexpr double kBeta1 = 0.8;
  constexpr double kBeta2 = 0.95;
  // Epsilon is far above rounding noise, so Adam does not amplify a gradient that should be 0.
  constexpr double kEpsilon = 1e-6;
  const double updates = ++*updates_.data_ptr<double>();
  const double step = rate / std::sqrt(weight_.size(3)) * std::sqrt(1 - std::pow(kBeta2, updates)) /
                      (1 - std::pow(kBeta1, updates));

  // The clamp keeps the gradient's square finite.
  gradient_.nan_to_num_(0, 0, 0).clamp_(-1e9, 1e9);
  first_moment_.lerp_(gradient_, 1 - kBeta1);
  second_moment_.lerp_(gradient_.square(), 1 - kBeta2);
  weight_.addcdiv_(first_moment_, second_moment_.sqrt().add_(kEpsilon), -step);
  gradient_.zero_();
  Refresh();
}

NamedTensors Predictor::State() const {
  return {{"predictor.weight", weight_},
          {"predictor.first_moment", first_moment_},
          {"predictor.second_moment", second_moment_},
          {"predictor.updates", updates_}};
}

void Predictor::Refresh() { rounded_.copy_(weight_); }

}  // namespace dsv::sparsity
