// Segments as the kernels read them; kernels/segments.h says what they mean.

#pragma once

#include <algorithm>

#include "kernels/runs.h"

namespace dsv::kernels::cuda {

struct Range {
  int begin, end;

  constexpr int size() const { return end - begin; }
};

// This has a row for each segment. A single row travels in the kernel's parameters, so that the
// usual sequence of one segment needs no copy to the device.
template <typename Row>
struct Table {
  const Row* rows;  // Null if there is only one.
  int count;
  Row only;

  constexpr const Row& operator[](int index) const { return rows == nullptr ? only : rows[index]; }

  // Returns the last row whose key is at most `value`. The keys must ascend.
  template <typename Key>
  constexpr const Row& Find(int value, const Key& key_of) const {
    if (rows == nullptr) return only;
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (key_of(rows[middle]) <= value ? low : high) = middle;
    }
    return rows[low];
  }
};

struct CutSegment {
  Range rows;
  int first_piece;
};

// These are segments that are each cut into pieces of kSize rows, such as cells or runs.
template <int kSize>
struct Pieces {
  Table<CutSegment> segments;
  int count;

  constexpr Range operator[](int piece) const {
    const CutSegment& own =
        segments.Find(piece, [](const CutSegment& row) { return row.first_piece; });
    const int begin = own.rows.begin + (piece - own.first_piece) * kSize;
    return {begin, std::min(own.rows.end, begin + kSize)};
  }

  // Returns the piece that holds the row at `index`.
  constexpr int Holding(int index) const {
    const CutSegment& own =
        segments.Find(index, [](const CutSegment& row) { return row.rows.begin; });
    return own.first_piece + static_cast<unsigned>(index - own.rows.begin) / kSize;
  }
};

struct VisibleSpan {
  Range keys;
  Range runs;  // The tail's runs that stand for those keys.
};

struct QuerySegment {
  Range places;
  int index, first_group, first_mean;
  int key_offset;     // A query's own key is its row plus this.
  Range own_segment;  // The key segment that holds those keys.
  int keys, runs;     // The numbers that are visible.
  int first_turn;     // Only selection uses this; see SelectionProblem.
  int span_count;
  VisibleSpan spans[kMaxVisibleSpans];

  constexpr Range PlacesOf(int group, int group_size) const {
    const int begin = places.begin + (group - first_group) * group_size;
    return {begin, std::min(places.end, begin + group_size)};
  }
};

}  // namespace dsv::kernels::cuda
