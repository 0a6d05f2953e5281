#include "kernels/self_check.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include <future>
#include <vector>

#include "kernels/block_ops.h"
#include "kernels/matrix_ops.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels {
namespace {

using Tensors = std::vector<at::Tensor>;

// No tile size divides this, so partial tiles are tested too.
constexpr int64_t kTokens = 701;
constexpr int64_t kHeads = 2;
constexpr int64_t kWidth = 528;

// Copies tensors to the CPU as fp32. The reference runs there, so a faulty GPU cannot affect it.
Tensors Widened(const Tensors& tensors) {
  Tensors result;
  for (const at::Tensor& tensor : tensors)
    result.push_back(tensor.to(at::kCPU, at::kFloat, false, /*copy=*/true));
  return result;
}

class Checker {
 public:
  Checker(at::Device device, double tolerance) : device_(device), tolerance_(tolerance) {}

  void Attention(int64_t head_dim, int64_t group_size) {
    const at::Tensor features = Draw({2, 1, kHeads, kTokens, kFeatureRank});
    const ContentGroups groups = GroupByContent(features[0], features[1]);
    const ContentGroups twin = twins::GroupByContent(features[0].cpu(), features[1].cpu(), {}, {});
    Compare("grouping", {groups.query_order, groups.key_order, groups.key_distances},
            {twin.query_order, twin.key_order, twin.key_distances});

    const at::Tensor means = QueryMeans(features[0], groups.query_order);
    Compare("the queries' means", {means},
            {RunMeans(InOrder(features[0].cpu().to(at::kFloat), twin.query_order), kQueryRun)});

    const std::vector<int64_t> counts = {300, 523};
    const at::Tensor selection = SelectKeys(means, features[1], counts, group_size, 0, 0.25,
                                            {groups.query_places, groups.key_distances});
    const at::Tensor twin_selection =
        twins::SelectKeys(means.cpu(), features[1].cpu(), counts, group_size, 0, 0.25,
                          {twin.query_places, twin.key_distances}, {});
    // Rounding may flip a key at the threshold, so this compares the fraction of bits that agree.
    const at::Tensor agree =
        UnpackSelection(selection.cpu(), kTokens) == UnpackSelection(twin_selection, kTokens);
    Compare("selection", {agree.to(at::kFloat).mean(-1)},
            {at::ones(selection.sizes().slice(0, 3))});

    const at::Tensor rows = Draw({3, 1, kHeads, kTokens, head_dim});
    CompareBothPasses("sparse attention", rows.unbind(), [&](const Tensors& x) {
      const auto there = [&](const at::Tensor& tensor) { return tensor.to(x[0].device()); };
      return SparseAttention(
                 x[0], x[1], x[2],
                 {.selection = there(selection),
                  .key_counts = counts,
                  .group_size = group_size,
                  .query_order = there(groups.query_order),
                  .key_order = there(groups.key_order),
                  .key_places = there(groups.key_places),
                  .tail_gains = at::full({1, 1, kHeads, 3}, 0.5, x[0].options().dtype(at::kFloat))})
          .output;
    });
  }

  void BlockSteps() {
    const Tensors x = Draw({2, 1, kTokens, kWidth}).unbind();
    const Tensors rows = Draw({2, 1, kWidth}).to(at::kFloat).unbind();
    const at::Tensor rotation = Draw({kTokens, 8, 2}).to(at::kFloat);
    CompareBothPasses("layer norm", {x[0], rows[0], rows[1]}, [](const Tensors& in) {
      const Branch branch = LayerNormBranch(in[0], in[1], in[2], 1e-6);
      return branch.normed + branch.residual;
    });
    CompareBothPasses("RMS norm", {x[0], rows[0][0]}, [&](const Tensors& in) {
      return RmsNormRope(in[0], in[1], rotation.to(in[0].device()), 1e-6);
    });
    CompareBothPasses("the gated residual", {x[0], x[1], rows[0]},
                      [](const Tensors& in) { return GatedResidual(in[0], in[1], in[2]); });
  }

  void MatrixSteps() {
    const at::Tensor weight = Draw({kWidth + 8, kWidth});
    const at::Tensor gate = Draw({weight.size(0)}).to(at::kFloat);
    const at::Tensor gradients = Draw({2, weight.size(0), kWidth}).to(at::kFloat);
    const auto run = [](const Tensors& in) {
      return Tensors{ColumnSums(in[0].unsqueeze(0)), Transposed(in[0]), GatedWeight(in[0], in[1]),
                     GatedWeightBackward(in[2], in[0], in[1], in[3]), in[3]};
    };
    const Tensors inputs = {weight, gate, gradients[0], gradients[1]};
    const Tensors expected = run(Widened(inputs));
    Compare("a linear layer's weights", run(inputs), expected);
  }

  void LowRank() {
    constexpr int64_t kRank = 32;
    const Tensors in = {Draw({kTokens, 2 * kWidth}), Draw({kRank, 2 * kWidth}),
                        Draw({kTokens, kRank})};
    const Tensors wide = Widened(in);
    const LowRankResult ours = LowRankProducts(in[0], in[1], in[2]);
    const LowRankResult twin = twins::LowRankProducts(wide[0], wide[1], wide[2]);
    Compare("an adapter's gradients", {ours.projected, ours.weighed},
            {twin.projected, twin.weighed});
  }

  void Gelu() {
    const Tensors x = Draw({2, kTokens, kWidth}).unbind();
    const Tensors wide = Widened(x);
    Compare("GELU", {x[0], x[1], GeluBackward(x[0], x[1]).column_sums},
            {wide[0], wide[1],
             twins::GeluBackward(wide[0], wide[1], GeluResults::kInPlace).column_sums});
  }

  void Fp8() {
    const Tensors x = Draw({2, kFewestFp8Rows + kTokens, kWidth}).unbind();
    const at::Tensor weight = x[1].narrow(0, 0, kWidth);
    Compare("FP8", {Fp8Product(QuantizeRows(x[0]), QuantizeRows(weight))},
            {twins::Fp8Product(twins::QuantizeRows(x[0].cpu()), twins::QuantizeRows(weight.cpu()),
                               {})});
    const Fp8Rows by_rows = QuantizeRows(x[0]);
    Compare("a weight's gradient in FP8", {Fp8WeightGradient(by_rows, x[1])},
            {Fp8WeightGradient(Fp8Rows{by_rows.values.cpu(), by_rows.scales.cpu()}, x[1].cpu())});

    const Tensors rows = Draw({2, 1, kWidth}).to(at::kFloat).unbind();
    const Branch branch = LayerNormBranch(x[0].unsqueeze(0), rows[0], rows[1], 1e-6, /*fp8=*/true);
    const Fp8Rows twin = twins::QuantizeRows(branch.normed[0].cpu());
    Compare("layer norm in FP8", {branch.fp8.values, branch.fp8.scales},
            {twin.values, twin.scales});
  }

 private:
  at::Tensor Draw(at::IntArrayRef sizes) {
    return at::randn(sizes, random_, at::kFloat).to(device_, at::kBFloat16);
  }

  void Compare(const char* kernel, const Tensors& actual, const Tensors& expected) const {
    const Tensors ours = Widened(actual);
    const Tensors right = Widened(expected);
    for (size_t i = 0; i < ours.size(); ++i) {
      const auto error = ((ours[i] - right[i]).norm() / right[i].norm()).item<double>();
      TORCH_CHECK(error <= tolerance_, "DSV's kernel for ", kernel, " gives wrong results on ",
                  device_, ": its relative error is ", error, ", and ", tolerance_,
                  " is allowed. The GPU is faulty, or of a kind that this build does not support");
    }
  }

  template <typename Operation>
  void CompareBothPasses(const char* kernel, const Tensors& inputs, const Operation& operation) {
    const at::Tensor upstream = Draw(inputs[0].sizes());
    const auto run = [&](Tensors leaves) {
      for (at::Tensor& leaf : leaves) leaf = leaf.detach().requires_grad_();
      const at::Tensor output = operation(leaves);
      Tensors results = torch::autograd::grad({output}, leaves, {upstream.to(output.options())});
      results.push_back(output.detach());
      return results;
    };
    Compare(kernel, run(inputs), run(Widened(inputs)));
  }

  at::Device device_;
  double tolerance_;
  at::Generator random_ = at::detail::createCPUGenerator(1);
};

}  // namespace

void CheckKernels(at::Device device, int64_t head_dim, int64_t group_size, double tolerance) {
  // A new thread escapes the caller's autocast, inference mode and activation checkpointing.
  std::async(std::launch::async, [&] {
    Checker checker(device, tolerance);
    checker.Attention(head_dim, group_size);
    checker.BlockSteps();
    checker.MatrixSteps();
    checker.LowRank();
    checker.Gelu();
  }).get();
}

void CheckFp8Products(at::Device device) { Checker(device, kSelfCheckTolerance).Fp8(); }

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  library.def(
      "check_kernels(Device device, int head_dim, int group_size, float? tolerance=None) -> ()",
      [](at::Device device, int64_t head_dim, int64_t group_size, std::optional<double> tolerance) {
        CheckKernels(device, head_dim, group_size, tolerance.value_or(kSelfCheckTolerance));
      });
}

}  // namespace dsv::kernels
