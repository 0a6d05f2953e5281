#include "kernels/bindings/segment_tables.h"

#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <utility>

namespace dsv::kernels::bindings {
namespace {

cuda::Range Narrowed(Span span) {
  return {static_cast<int>(span.begin), static_cast<int>(span.end)};
}

}  // namespace

std::vector<cuda::QuerySegment> QueryRows(const Segments& segments, int64_t group_size) {
  const std::vector<Span> key_segments = SpansOf(segments.key_lengths);
  std::vector<cuda::QuerySegment> rows;
  int groups = 0;
  int means = 0;
  for (const QuerySegment& segment : segments.queries) {
    const auto after = std::ranges::upper_bound(key_segments, segment.first_key, {}, &Span::begin);
    cuda::QuerySegment row = {
        .places = Narrowed(segment.places),
        .index = static_cast<int>(rows.size()),
        .first_group = groups,
        .first_mean = means,
        .key_offset = static_cast<int>(segment.first_key - segment.places.begin),
        .own_segment = Narrowed(*std::prev(after))};
    for (const Span& keys : segment.visible) {
      const Span runs = segments.RunsOf(keys);
      row.spans[row.span_count++] = {Narrowed(keys), Narrowed(runs)};
      row.keys += keys.size();
      row.runs += runs.size();
    }
    rows.push_back(row);
    groups += CeilDiv(segment.places.size(), group_size);
    means += CeilDiv(segment.places.size(), kQueryRun);
  }
  return rows;
}

std::vector<Span> SpansOf(at::IntArrayRef lengths) {
  std::vector<Span> spans;
  int64_t first = 0;
  for (const int64_t length : lengths) {
    spans.push_back({first, first + length});
    first += length;
  }
  return spans;
}

// Every block of a model needs the same few tables, so recent ones stay on the device. A copy
// serves only the stream that made it, since another stream might run before the copy has arrived.
const void* TableUploads::Upload(const void* table, size_t bytes) {
  constexpr size_t kMostKept = 1024;
  thread_local std::map<std::pair<uint64_t, std::string>, at::Tensor> kept;
  if (kept.size() >= kMostKept) kept.clear();
  const c10::Stream stream = c10::cuda::getCurrentCUDAStream(device_.index()).unwrap();
  at::Tensor& copy = kept[{stream.hash(), std::string(static_cast<const char*>(table), bytes)}];
  if (!copy.defined()) {
    const at::Tensor staged =
        at::empty({static_cast<int64_t>(bytes)}, at::dtype(at::kByte).pinned_memory(true));
    std::memcpy(staged.data_ptr(), table, bytes);
    copy = staged.to(device_, at::kByte, /*non_blocking=*/true);
  }
  return held_.emplace_back(copy).const_data_ptr();
}

}  // namespace dsv::kernels::bindings
