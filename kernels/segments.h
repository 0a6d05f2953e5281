// Segments are an attention mask: they divide queries and keys into ranges, and say which ranges of
// keys each range of queries may see. They describe block-causal attention, teacher forcing, packed
// clips and a key cache.
//
// Sparse attention pools rows in three ways: cells are sorted by content, groups of queries share
// their selected keys, and runs of kKeyRun keys are averaged. All three restart at each segment's
// boundary, so none mixes two segments. No row is padded, so a segment's last cell, group or run
// may be short.

#pragma once

#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <vector>

#include "kernels/runs.h"

namespace dsv::kernels {

// The indices from `begin` up to, but not including, `end`.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// Consecutive queries that all see the same keys.
struct QuerySegment {
  // The queries' rows or, if the queries are reordered, their positions in that order. A caller
  // that computes only some of a segment's groups starts this range at the first of those groups.
  Span places;
  // The key that is the same token as the query in row `places.begin`. All of these queries' own
  // tokens must lie in one key segment.
  int64_t first_key = 0;
  // One to kMaxVisibleSpans spans of keys, ascending, each made of whole key segments.
  std::vector<Span> visible;

  int64_t VisibleKeys() const;
};

// An empty Segments means that every query sees every key.
struct Segments {
  // The number of keys in each key segment. Any later keys are global: every query sees them.
  std::vector<int64_t> key_lengths;
  // These ascend and do not overlap. A query that is in none of them has no output or gradient.
  // Groups, and the means of kQueryRun queries, are numbered through the segments in this order.
  std::vector<QuerySegment> queries;

  bool empty() const { return key_lengths.empty(); }
  // Returns the number of queries in each query segment.
  std::vector<int64_t> QueryLengths() const;
  // Returns these segments or, if there are none, a single segment with all queries and keys.
  Segments OrWhole(int64_t places, int64_t keys) const;
  // Returns the runs that cover `keys`, which must consist of whole key segments.
  Span RunsOf(Span keys) const;
  // Throws c10::Error unless these are valid segments of that many queries and keys.
  void Check(const char* operation, int64_t places, int64_t keys) const;

  // PyTorch's operators take no structs. They get `key_lengths`, and nine numbers for each query
  // segment: its places, its first key and three visible spans, of which unused ones are empty.
  std::vector<int64_t> QueryNumbers() const;
  static Segments FromNumbers(c10::IntArrayRef key_lengths, c10::IntArrayRef query_numbers);
};

// Returns the number of pieces when each of `lengths` is cut into pieces of at most `size` rows.
int64_t CountPieces(c10::IntArrayRef lengths, int64_t size);

// Throws c10::Error unless `lengths` is empty, or is positive and adds up to `rows`.
void CheckLengths(const char* operation, c10::IntArrayRef lengths, int64_t rows);

// Returns `lengths` or, if that is empty, the one length `rows`.
std::vector<int64_t> LengthsOrWhole(c10::IntArrayRef lengths, int64_t rows);

}  // namespace dsv::kernels
