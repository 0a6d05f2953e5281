#include "attention/layout/search/search.h"

#include "attention/layout/search/hybrid_search.h"
#include "attention/layout/search/split_search.h"

namespace dsv::layout {

BlockPlan BestLayout(const CostModel& model, const BlockLoad& block) {
  Candidates candidates(model, block);
  // Layouts that split single heads usually win, so they are searched first. Most grids of ranks
  // can then be dismissed without being priced.
  candidates.set_prefers_balance(true);
  SearchSplits(candidates);
  // A grid is judged by time alone, so that the result is never slower than the best one.
  candidates.set_prefers_balance(false);
  SearchHybrids(candidates);
  return candidates.TakeBest();
}

BlockPlan BestWholeHeadHybrid(const CostModel& model, const BlockLoad& block) {
  Candidates candidates(model, block);
  SearchHybrids(candidates);
  return candidates.TakeBest();
}

}  // namespace dsv::layout
