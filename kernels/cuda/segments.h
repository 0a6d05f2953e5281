// The attention mask in the form that the kernels read. A segment is a range of queries that see
// the same keys, or a range of keys that are seen together; see kernels/segments.h.

#pragma once

#include <algorithm>

#include "kernels/runs.h"

namespace dsv::kernels::cuda {

struct Range {
  int begin, end;

  constexpr int size() const { return end - begin; }
};

// A table with a row for each segment. A single row is passed in the kernel's parameters, so the
// usual case of one segment needs no copy to the device.
template <typename Row>
struct Table {
  const Row* rows;  // Null if there is only one.
  int count;
  Row only;

  constexpr const Row& operator[](int index) const { return rows == nullptr ? only : rows[index]; }

  // Returns the last row for which key_of(row) <= value. The rows must be sorted by key_of.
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

// Segments that are each cut into pieces of kSize rows. A segment's last piece may be shorter.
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
  Range runs;  // The runs of kKeyRun keys that cover `keys`.
};

struct QuerySegment {
  Range places;
  int index, first_group, first_mean;
  int key_offset;     // Adding this to a query's row gives the key of the same token.
  Range own_segment;  // The key segment that holds the queries' own tokens.
  int keys, runs;     // The numbers of visible keys and runs.
  int first_turn;     // Only selection uses this; see SelectionProblem.
  int span_count;
  VisibleSpan spans[kMaxVisibleSpans];

  constexpr Range PlacesOf(int group, int group_size) const {
    const int begin = places.begin + (group - first_group) * group_size;
    return {begin, std::min(places.end, begin + group_size)};
  }
};

}  // namespace dsv::kernels::cuda
