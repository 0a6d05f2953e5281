#include "kernels/sparse_attention.h"

#include <ATen/ATen.h>
#include <torch/autograd.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "kernels/bindings/bindings.h"
#include "kernels/runs.h"
#include "kernels/tensors.h"
#include "kernels/twins/twins.h"

namespace dsv::kernels {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr const char* kName = "sparse_attention";

void CheckKeyHeads(const Tensor& query, const Tensor& key, const SparsePattern& pattern) {
  if (pattern.key_heads.empty()) return;
  const auto [least, most] = std::ranges::minmax(pattern.key_heads);
  TORCH_CHECK(
      query.sym_size(1) == std::ssize(pattern.key_heads) && least >= 0 && key.sym_size(1) > most,
      "sparse_attention: key_heads is ", at::IntArrayRef(pattern.key_heads),
      "; expected one of the ", key.sym_size(1), " heads of K for each of the ", query.sym_size(1),
      " heads of Q");
}

// Checks the pattern's tensors. `grid_keys` is the number of keys that are not global.
void CheckPattern(const Tensor& query, const c10::SymInt& grid_keys, const SparsePattern& pattern) {
  const c10::SymInt batch = query.sym_size(0);
  const c10::SymInt heads = query.sym_size(1);
  const c10::SymInt places =
      (pattern.query_order.defined() ? pattern.query_order : query).sym_size(2);
  const c10::SymInt words = (grid_keys + kKeyRun - 1) / kKeyRun;
  c10::SymInt groups = (places + pattern.group_size - 1) / pattern.group_size;
  c10::SymInt runs = words;
  if (const Segments& segments = pattern.segments; !segments.empty() || !segments.queries.empty()) {
    segments.Check(kName, places.guard_int(__FILE__, __LINE__),
                   grid_keys.guard_int(__FILE__, __LINE__));
    groups = CountPieces(segments.QueryLengths(), pattern.group_size);
    runs = CountPieces(segments.key_lengths, kKeyRun);
  }
  const auto check = [&](const char* name, const Tensor& tensor, c10::SymIntArrayRef sizes,
                         at::ScalarType type) {
    CheckTensor(kName, name, tensor, sizes, type, query.device());
  };

  check("selection", pattern.selection, {batch, heads, groups, words}, at::kLong);
  if (pattern.query_order.defined()) {
    check("query_order", pattern.query_order, {batch, heads, places}, at::kInt);
  }
  if (pattern.key_order.defined() || pattern.key_places.defined()) {
    check("key_order", pattern.key_order, {batch, heads, grid_keys}, at::kInt);
    check("key_places", pattern.key_places, {batch, heads, grid_keys}, at::kInt);
  }
  if (pattern.tail_gains.defined()) {
    TORCH_CHECK(pattern.tail, "sparse_attention: tail_gains were given, but tail is false");
    const int64_t segments = std::max<int64_t>(1, std::ssize(pattern.segments.queries));
    check("tail_gains", pattern.tail_gains, {batch, segments, heads, 3}, AccumulateType(query));
  }
  if (pattern.tail_key.defined() || pattern.tail_value.defined()) {
    TORCH_CHECK(pattern.tail, "sparse_attention: a tail was given, but tail is false");
    check("tail_key", pattern.tail_key, {batch, heads, runs, query.sym_size(3)},
          query.scalar_type());
    check("tail_value", pattern.tail_value, {batch, heads, runs, query.sym_size(3)},
          query.scalar_type());
  }
}

void CheckInputs(const Tensor& query, const Tensor& key, const Tensor& value,
                 const SparsePattern& pattern) {
  TORCH_CHECK(
      query.dim() == 4 && key.dim() == 4 && key.sym_size(2) > 0 && query.is_floating_point(),
      "sparse_attention: query is ", query.scalar_type(), " ", query.sym_sizes(), " and key is ",
      key.sym_sizes(),
      "; expected floating-point [batch, heads, tokens, dim], with at least one key");
  TORCH_CHECK(pattern.group_size > 0, "sparse_attention: group_size is ", pattern.group_size,
              "; expected a positive number");
  const c10::SymInt batch = query.sym_size(0);
  const c10::SymInt heads = query.sym_size(1);
  const c10::SymInt keys = key.sym_size(2);
  const c10::SymInt global_keys =
      pattern.global_mask.defined() ? pattern.global_mask.sym_size(-1) : 0;
  const c10::SymInt grid_keys = keys - global_keys;

  CheckKeyHeads(query, key, pattern);
  const std::array<c10::SymInt, 4> key_sizes = {
      batch, pattern.key_heads.empty() ? heads : key.sym_size(1), keys, query.sym_size(3)};
  CheckTensor(kName, "key", key, key_sizes, query.scalar_type(), query.device());
  CheckTensor(kName, "value", value, key_sizes, query.scalar_type(), query.device());
  CheckPattern(query, grid_keys, pattern);
  if (pattern.global_mask.defined()) {
    CheckTensor(kName, "global_mask", pattern.global_mask, {batch, global_keys}, at::kBool,
                query.device());
    TORCH_CHECK(grid_keys > 0, "sparse_attention: ", global_keys, " of ", keys,
                " keys are global; at least one must not be");
  }
  TORCH_CHECK(heads == std::ssize(pattern.key_counts), "sparse_attention: key_counts has ",
              pattern.key_counts.size(), " entries; expected one for each of ", heads, " heads");
  for (const int64_t count : pattern.key_counts) {
    TORCH_CHECK(count >= 0 && grid_keys >= count, "sparse_attention: key_counts holds ", count,
                "; expected 0 to ", grid_keys);
  }
  const double scale = pattern.scale.value_or(1);
  TORCH_CHECK(std::isfinite(scale) && scale > 0, "sparse_attention: scale is ", scale,
              "; expected a positive number");
}

// Returns whether a CUDA kernel supports these arguments. If none does on a GPU, it warns once.
bool TakesKernels(const Tensor& query, int64_t group_size) {
  if (SparseAttentionPath(query, group_size) != "aten") return true;
  if (query.is_cuda()) {
    TORCH_WARN_ONCE("sparse_attention: taking the slow ATen path for ", query.scalar_type(), " ",
                    query.sizes(), " in groups of ", group_size,
                    ". The kernels need a CUDA build, bf16, a dim of 32, 64, 96, 128 or 256, and "
                    "groups of 32, 64, 128 or 256");
  }
  return false;
}

AttentionOutput Forward(const Tensor& query, const Tensor& key, const Tensor& value,
                        const SparsePattern& pattern) {
  CheckInputs(query, key, value, pattern);
  if (query.is_meta()) return EmptyOutput(query, pattern);
  if (TakesKernels(query, pattern.group_size)) {
    if constexpr (bindings::kBuilt) return bindings::SparseAttention(query, key, value, pattern);
  }
  return twins::SparseAttention(query, key, value, pattern);
}

// PyTorch's dispatcher takes no structs, so the operators take the pattern's fields as arguments.
SparsePattern PatternOf(const Tensor& selection, at::IntArrayRef key_counts, int64_t group_size,
                        bool tail, const OptionalTensor& tail_key, const OptionalTensor& tail_value,
                        std::optional<double> scale, const OptionalTensor& global_mask,
                        const OptionalTensor& query_order, const OptionalTensor& key_order,
                        const OptionalTensor& key_places, at::IntArrayRef key_lengths,
                        at::IntArrayRef query_segments, at::IntArrayRef key_heads,
                        const OptionalTensor& tail_gains) {
  return {selection,
          key_counts.vec(),
          group_size,
          tail,
          OrUndefined(tail_key),
          OrUndefined(tail_value),
          scale,
          OrUndefined(global_mask),
          OrUndefined(query_order),
          OrUndefined(key_order),
          OrUndefined(key_places),
          Segments::FromNumbers(key_lengths, query_segments),
          key_heads.vec(),
          OrUndefined(tail_gains)};
}

template <typename Signature>
struct OperatorsFor;

// Each operator takes its tensors, and then the arguments of PatternOf.
template <typename... Arguments>
struct OperatorsFor<SparsePattern(Arguments...)> {
  template <auto kImplementation>
  static std::tuple<Tensor, Tensor> ForwardPass(const Tensor& query, const Tensor& key,
                                                const Tensor& value, Arguments... arguments) {
    const AttentionOutput result = kImplementation(query, key, value, PatternOf(arguments...));
    return {result.output, result.log_sum_exp};
  }

  static std::vector<Tensor> BackwardPass(const Tensor& output_gradient, const Tensor& output,
                                          const Tensor& log_sum_exp, const Tensor& query,
                                          const Tensor& key, const Tensor& value,
                                          Arguments... arguments) {
    const AttentionGradients result = SparseAttentionBackward(
        output_gradient, query, key, value, PatternOf(arguments...), {output, log_sum_exp});
    if (!result.tail_key.defined()) return {result.query, result.key, result.value};
    return {result.query, result.key, result.value, result.tail_key, result.tail_value};
  }
};

using Operators = OperatorsFor<decltype(PatternOf)>;

// Both passes go through the dispatcher, so that torch.compile can trace them.
class Differentiable : public torch::autograd::Function<Differentiable> {
 public:
  // Autograd sees only tensors that are arguments, so the pattern's tail is passed again.
  static variable_list forward(AutogradContext* context, const Tensor& query, const Tensor& key,
                               const Tensor& value, const OptionalTensor& tail_key,
                               const OptionalTensor& tail_value, const SparsePattern& pattern) {
    static const auto kOperator = c10::Dispatcher::singleton()
                                      .findSchemaOrThrow("dsv::sparse_attention", "")
                                      .typed<decltype(Operators::ForwardPass<Forward>)>();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const std::vector<int64_t> query_segments = pattern.segments.QueryNumbers();
    const auto [output, log_sum_exp] = kOperator.call(
        query, key, value, pattern.selection, pattern.key_counts, pattern.group_size, pattern.tail,
        tail_key, tail_value, pattern.scale, IfDefined(pattern.global_mask),
        IfDefined(pattern.query_order), IfDefined(pattern.key_order), IfDefined(pattern.key_places),
        pattern.segments.key_lengths, query_segments, pattern.key_heads,
        IfDefined(pattern.tail_gains));
    context->save_for_backward({output, log_sum_exp, query, key, value, pattern.selection,
                                pattern.tail_key, pattern.tail_value, pattern.global_mask,
                                pattern.query_order, pattern.key_order, pattern.key_places,
                                pattern.tail_gains});
    context->saved_data["key_counts"] = pattern.key_counts;
    context->saved_data["group_size"] = pattern.group_size;
    context->saved_data["tail"] = pattern.tail;
    context->saved_data["scale"] = pattern.scale;
    context->saved_data["key_lengths"] = pattern.segments.key_lengths;
    context->saved_data["query_segments"] = query_segments;
    context->saved_data["key_heads"] = pattern.key_heads;
    context->mark_non_differentiable({log_sum_exp});
    return {output, log_sum_exp};
  }

  static variable_list backward(AutogradContext* context, variable_list upstream) {
    static const auto kOperator = c10::Dispatcher::singleton()
                                      .findSchemaOrThrow("dsv::sparse_attention_backward", "")
                                      .typed<decltype(Operators::BackwardPass)>();
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    variable_list gradients = kOperator.call(
        upstream[0], saved[0], saved[1], saved[2], saved[3], saved[4], saved[5],
        data["key_counts"].toIntVector(), data["group_size"].toInt(), data["tail"].toBool(),
        IfDefined(saved[6]), IfDefined(saved[7]), data["scale"].toOptional<double>(),
        IfDefined(saved[8]), IfDefined(saved[9]), IfDefined(saved[10]), IfDefined(saved[11]),
        data["key_lengths"].toIntVector(), data["query_segments"].toIntVector(),
        data["key_heads"].toIntVector(), IfDefined(saved[12]));
    gradients.resize(6);  // One for each argument of forward.
    return gradients;
  }
};

AttentionOutput ThroughAutograd(const Tensor& query, const Tensor& key, const Tensor& value,
                                const SparsePattern& pattern) {
  const variable_list result = Differentiable::apply(query, key, value, IfDefined(pattern.tail_key),
                                                     IfDefined(pattern.tail_value), pattern);
  return {result[0], result[1]};
}

}  // namespace

double SparsePattern::ScaleFor(const Tensor& query) const {
  return scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
}

AttentionOutput SparseAttention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const SparsePattern& pattern) {
  return (at::GradMode::is_enabled() ? ThroughAutograd : Forward)(query, key, value, pattern);
}

AttentionGradients SparseAttentionBackward(const Tensor& output_gradient, const Tensor& query,
                                           const Tensor& key, const Tensor& value,
                                           const SparsePattern& pattern,
                                           const AttentionOutput& forward) {
  CheckInputs(query, key, value, pattern);
  const auto sizes = query.sym_sizes();
  CheckTensor(kName, "output_gradient", output_gradient, sizes, query.scalar_type(),
              query.device());
  CheckTensor(kName, "output", forward.output, sizes, query.scalar_type(), query.device());
  CheckTensor(kName, "log_sum_exp", forward.log_sum_exp, LogSumExpSizes(query, pattern),
              AccumulateType(query), query.device());
  const at::NoGradGuard no_gradient;
  if (query.is_meta()) return EmptyGradients(query, key, value, pattern);
  if (TakesKernels(query, pattern.group_size)) {
    if constexpr (bindings::kBuilt)
      return bindings::SparseAttentionBackward(output_gradient, query, key, value, pattern,
                                               forward);
  }
  return twins::SparseAttentionBackward(output_gradient, query, key, value, pattern, forward);
}

std::vector<int64_t> SlopeSample(const Segments& segments, const QuerySegment& segment) {
  auto own = segments.key_lengths.begin();
  for (int64_t end = *own; end <= segment.first_key;) end += *++own;
  const int64_t stride = SlopeStride(segment.VisibleKeys(), *own);
  std::vector<int64_t> sample;
  int64_t offset = 0;
  for (const Span& span : segment.visible) {
    for (; offset < span.size(); offset += stride) sample.push_back(span.begin + offset);
    offset -= span.size();
  }
  return sample;
}

std::string_view SparseAttentionPath(const Tensor& query, int64_t group_size) {
  if constexpr (bindings::kBuilt) {
    const std::string_view name = bindings::AttentionBackEnd(query, group_size);
    if (!name.empty()) return name;
  }
  return "aten";
}

TORCH_LIBRARY_FRAGMENT(dsv, library) {
  const std::string arguments =
      "Tensor query, Tensor key, Tensor value, Tensor selection, int[] key_counts, int group_size, "
      "bool tail=True, Tensor? tail_key=None, Tensor? tail_value=None, float? scale=None, "
      "Tensor? global_mask=None, Tensor? query_order=None, Tensor? key_order=None, "
      "Tensor? key_places=None, int[] key_lengths=[], int[] query_segments=[], int[] key_heads=[], "
      "Tensor? tail_gains=None";
  const std::string forward =
      "sparse_attention(" + arguments + ") -> (Tensor output, Tensor log_sum_exp)";
  const std::string backward =
      "sparse_attention_backward(Tensor output_gradient, Tensor output, Tensor log_sum_exp, " +
      arguments + ") -> Tensor[]";
  library.def(forward.c_str(), {at::Tag::pt2_compliant_tag});
  library.def(backward.c_str(), {at::Tag::pt2_compliant_tag});
  library.def("sparse_attention_path(Tensor query, int group_size) -> str",
              [](const Tensor& query, int64_t group_size) {
                return std::string(SparseAttentionPath(query, group_size));
              });
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl("sparse_attention", key, Operators::ForwardPass<Forward>);
    library.impl("sparse_attention_backward", key, Operators::BackwardPass);
  }
  library.impl("sparse_attention", c10::DispatchKey::Autograd,
               Operators::ForwardPass<ThroughAutograd>);
}

}  // namespace dsv::kernels
