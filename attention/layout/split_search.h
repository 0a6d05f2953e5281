// Layouts that split heads by query groups, which balance however uneven the heads are and whether
// or not the ranks divide them.

#pragma once

#include "attention/layout/candidates.h"

namespace dsv::layout {

// Every head that a rank touches costs it that head's keys and values, so the search caps the heads
// on a rank and balances under the cap. With H heads on N ranks, a cap of ceil(H / N) is the least
// that holds them all, and ceil((H + N - 1) / N) always allows an even cut; both are entered.
void SearchSplits(Candidates& candidates);

}  // namespace dsv::layout
