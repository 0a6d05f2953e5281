#include "attention/sparsity/measuring/calibration.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <functional>
#include <iomanip>
#include <optional>
#include <vector>

#include "attention/sparsity/dense_attention.h"
#include "attention/sparsity/density.h"
#include "attention/sparsity/device.h"
#include "attention/sparsity/measuring/tail_fit.h"
#include "attention/sparsity/selecting/scorer.h"
#include "kernels/self_check.h"

namespace dsv::sparsity {
namespace {

namespace fs = std::filesystem;

// Raise this whenever the cache file's format or a kernel changes.
constexpr int kCacheVersion = 8;

// Returns the number of tokens at which to time the kernels. It is close to the job's largest clip,
// but clamped so that the kernels keep the device busy and still finish quickly.
int64_t ProbeTokens(const Options& options) {
  const auto tokens = static_cast<int64_t>(std::bit_ceil<uint64_t>(options.max_tokens));
  return options.device.is_cpu() ? std::clamp<int64_t>(tokens, 1024, 2048)
                                 : std::clamp<int64_t>(tokens, 4096, 16384);
}

double ThreadSeconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

// Times work so that other programs on the machine affect the result little. On a CPU, Timer runs
// the work on one thread, reads that thread's CPU time, and divides by the usual number of threads.
// Timing several threads would also count their waits for each other.
class Timer {
 public:
  explicit Timer(at::Device device)
      : device_(device), threads_(device.is_cpu() ? at::get_num_threads() : 1) {
    if (threads_ > 1) at::set_num_threads(1);
  }
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() {
    if (threads_ > 1) at::set_num_threads(threads_);
  }

  // Returns the shortest time of `work`, after one warm-up call. The work is repeated until its two
  // shortest times agree to within 15%, or until it has run kMostRuns times.
  double Seconds(const std::function<at::Tensor()>& work) {
    constexpr size_t kMostRuns = 12;
    work();
    std::vector<double> times;
    const auto agree = [&] { return times.size() >= 3 && times[1] < 1.15 * times[0]; };
    while (!agree() && times.size() < kMostRuns) {
      Stopwatch stopwatch(device_);
      const double start = ThreadSeconds();
      stopwatch.Time(work);
      times.push_back(device_.is_cpu() ? ThreadSeconds() - start : stopwatch.Seconds());
      std::ranges::sort(times);
    }
    steady_ = steady_ && agree();
    return times[0] / threads_;
  }

  // Returns whether the two shortest times agreed in every call of Seconds so far.
  bool steady() const { return steady_; }

 private:
  at::Device device_;
  int threads_;
  bool steady_ = true;
};

Options WithHeads(Options options, int64_t heads) {
  options.blocks = 1;
  options.heads = heads;
  // The window selector uses the same kernel as the low-rank selector, so time the latter instead.
  if (options.selector == Selector::kWindow) options.selector = Selector::kLowRank;
  return options;
}

// Times each stage of attention (grouping, key selection and the attention kernels) for the first
// `queries` queries of some heads, against all keys.
class Probe {
 public:
  // `rows` is the queries, keys, values and output gradient, [4, 1, tokens, heads, head_dim].
  Probe(const Options& options, const at::Tensor& rows, int64_t queries, Timer& timer)
      : timer_(timer),
        options_(WithHeads(options, rows.size(3))),
        key_(rows[1].transpose(1, 2)),
        value_(rows[2].transpose(1, 2)),
        predictor_(options_),
        scorer_(options_, &predictor_) {
    const int64_t held =
        options.grouping == Grouping::kContent
            ? std::min(kernels::CeilDiv(queries, kernels::kCell) * kernels::kCell, key_.size(2))
            : queries;
    queries_ = {rows[0].narrow(1, 0, held).transpose(1, 2), {{0, held}}, {{0, queries}}};
    gradient_ = rows[3].narrow(1, 0, held).transpose(1, 2);
    scoring_ = Score();
  }

  double DenseSeconds() const {
    return timer_.Seconds([&] {
      DenseState state;
      const at::Tensor output = DenseAttention(queries_.rows, key_, value_, state);
      return DenseAttentionBackward(gradient_, queries_.rows, key_, value_, output, state).query;
    });
  }

  double SparseSeconds(int64_t key_count) const {
    kernels::SparsePattern pattern = Select(key_count);
    pattern.tail_gains =
        TailFit(options_).Gains(HeadSet::Consecutive(0, 0, options_.heads), 1, 1, {});
    return timer_.Seconds([&] {
      const kernels::AttentionOutput forward =
          kernels::SparseAttention(queries_.rows, key_, value_, pattern);
      return kernels::SparseAttentionBackward(gradient_, queries_.rows, key_, value_, pattern,
                                              forward)
          .query;
    });
  }

  double SelectionSeconds(int64_t key_count) const {
    return timer_.Seconds([&] { return Select(key_count).selection; });
  }

  // Returns the time to project and group the tokens, which is linear in the number of tokens.
  double GroupingSeconds() const {
    return timer_.Seconds([&] { return Score().query_means; });
  }

 private:
  Scoring Score() const {
    const HeadSet all = HeadSet::Consecutive(0, 0, options_.heads);
    return scorer_.Score(all, queries_, scorer_.KeyFeatures(all, key_),
                         TokenGrid{.frames = key_.size(2)}, options_.group_size);
  }

  kernels::SparsePattern Select(int64_t key_count) const {
    return SelectPattern(scoring_, queries_, std::vector<int64_t>(options_.heads, key_count),
                         {key_.size(2), options_.group_size, options_.tail});
  }

  Timer& timer_;
  Options options_;
  at::Tensor key_, value_, gradient_;
  Predictor predictor_;
  Scorer scorer_;
  Queries queries_;
  Scoring scoring_;
};

std::string CacheName(const Options& options) {
  std::string name = c10::str("v", kCacheVersion, "-", DeviceName(options.device), "-",
                              options.dtype, "-dim", options.head_dim, "-group", options.group_size,
                              "-tokens", ProbeTokens(options), options.tail ? "-tail" : "",
                              options.grouping == Grouping::kContent ? "-content" : "",
                              options.selector == Selector::kFullRank ? "-full" : "");
  if (options.device.is_cpu()) name += c10::str("-threads", at::get_num_threads());
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
  return name;
}

std::optional<Costs> Read(const fs::path& path) {
  Costs costs;
  std::ifstream file(path);
  file >> costs.dense_seconds_per_pair >> costs.sparse_seconds_per_pair >>
      costs.selection_seconds_per_pair >> costs.sparse_seconds_per_query >>
      costs.sparse_seconds_per_key;
  const bool whole = file.get() == '\n';
  if (!whole || costs.dense_seconds_per_pair <= 0 || costs.sparse_seconds_per_pair <= 0) {
    return std::nullopt;
  }
  return costs;
}

void StoreIfFirst(const fs::path& path, const Costs& costs) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const fs::path draft = c10::str(path.string(), ".", getpid(), "-", gettid());
  std::ofstream(draft) << std::setprecision(17) << costs.dense_seconds_per_pair << ' '
                       << costs.sparse_seconds_per_pair << ' ' << costs.selection_seconds_per_pair
                       << ' ' << costs.sparse_seconds_per_query << ' '
                       << costs.sparse_seconds_per_key << '\n';
  fs::create_hard_link(draft, path, ignored);  // Unlike a rename, this never replaces a file.
  if (!Read(path)) fs::rename(draft, path, ignored);
  fs::remove(draft, ignored);
}

Costs MeasureCosts(const Options& options, Timer& timer) {
  const at::NoGradGuard no_gradients;
  const int64_t heads = options.device.is_cpu() ? 2 : 8;
  const KeyGeometry geometry = {ProbeTokens(options), options.group_size, options.tail};
  const at::Tensor rows = at::randn({4, 1, geometry.tokens, heads, options.head_dim},
                                    at::detail::createCPUGenerator(1), at::kFloat)
                              .to(options.device, options.dtype);
  const Probe whole(options, rows, geometry.tokens, timer);

  const auto queries = static_cast<double>(heads * geometry.tokens);
  const double pairs = queries * static_cast<double>(geometry.tokens);
  const int64_t few = geometry.KeyCount(0.125);
  const int64_t many = geometry.KeyCount(0.5);
  const double few_seconds = whole.SparseSeconds(few);
  const double many_seconds = whole.SparseSeconds(many);
  // This fits time against density with a line through the two timings. The clamp keeps the slope
  // positive and the intercept at least 0, however noisy the timings are.
  const double through_origin = many_seconds / geometry.Density(many);
  const double slope =
      std::clamp((many_seconds - few_seconds) / (geometry.Density(many) - geometry.Density(few)),
                 through_origin / 16, through_origin);

  // Measure the cost per key that does not depend on the number of queries. To isolate it, view all
  // heads as one long head, and run a single query group that selects the fewest keys possible.
  const Probe part(options, rows.view({4, 1, -1, 1, options.head_dim}), options.group_size, timer);
  const double part_seconds = part.GroupingSeconds() + part.SelectionSeconds(options.group_size) +
                              part.SparseSeconds(options.group_size);
  return {
      .dense_seconds_per_pair = whole.DenseSeconds() / pairs,
      .sparse_seconds_per_pair = slope / pairs,
      .selection_seconds_per_pair = whole.SelectionSeconds(few) / pairs,
      .sparse_seconds_per_query =
          ((through_origin - slope) * geometry.Density(many) + whole.GroupingSeconds()) / queries,
      .sparse_seconds_per_key = part_seconds / queries};
}

}  // namespace

Costs CachedCosts(const Options& options, const fs::path& folder) {
  const fs::path path = folder / CacheName(options);
  if (const auto stored = Read(path)) return *stored;
  Timer timer(options.device);
  const Costs measured = MeasureCosts(options, timer);
  if (timer.steady()) StoreIfFirst(path, measured);
  return Read(path).value_or(measured);
}

void CheckKernelsOnce(const Options& options, const fs::path& folder) {
  if (options.device.is_cpu() || options.dtype != at::kBFloat16) return;
  const fs::path passed = folder / (CacheName(options) + "-checked");
  std::error_code ignored;
  if (fs::exists(passed, ignored)) return;
  kernels::CheckKernels(options.device, options.head_dim, options.group_size);
  if (options.may_halve_groups)
    kernels::CheckKernels(options.device, options.head_dim, options.group_size / 2);
  fs::create_directories(folder, ignored);
  std::ofstream(passed).flush();
}

fs::path CalibrationFolder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value != nullptr ? value : "");
  };
  fs::path cache = variable("XDG_CACHE_HOME");
  if (cache.empty()) cache = variable("HOME") / ".cache";
  return cache / "dsv" / "calibration";
}

}  // namespace dsv::sparsity
