// Converts Segments, the attention mask of kernels/segments.h, to the tables that the kernels read.

#pragma once

#include <ATen/ATen.h>

#include <vector>

#include "kernels/cuda/segments.h"
#include "kernels/segments.h"

namespace dsv::kernels::bindings {

// Returns a row for each query segment. `segments` must not be empty.
std::vector<cuda::QuerySegment> QueryRows(const Segments& segments, int64_t group_size);

// Returns the row ranges of consecutive segments of these lengths, starting from row 0.
std::vector<Span> SpansOf(at::IntArrayRef lengths);

// Copies tables to a device asynchronously. The object must outlive the launches that read them.
class TableUploads {
 public:
  explicit TableUploads(at::Device device) : device_(device) {}

  template <typename Row>
  cuda::Table<Row> Of(const std::vector<Row>& rows) {
    if (rows.size() == 1) return {.rows = nullptr, .count = 1, .only = rows[0]};
    return {.rows = static_cast<const Row*>(Upload(rows.data(), rows.size() * sizeof(Row))),
            .count = static_cast<int>(rows.size())};
  }

  template <int kSize>
  cuda::Pieces<kSize> Cut(const std::vector<Span>& segments) {
    std::vector<cuda::CutSegment> rows;
    int count = 0;
    for (const Span& span : segments) {
      rows.push_back({{static_cast<int>(span.begin), static_cast<int>(span.end)}, count});
      count += CeilDiv(span.size(), kSize);
    }
    return {Of(rows), count};
  }

 private:
  const void* Upload(const void* table, size_t bytes);

  at::Device device_;
  std::vector<at::Tensor> held_;
};

}  // namespace dsv::kernels::bindings
