#include "attention/layout/search/search.h"

#include "attention/layout/search/hybrid_search.h"
#include "attention/layout/search/split_search.h"

namespace dsv::layout {

BlockPlan BestLayout(const CostModel& model, const BlockLoad& block) {
  Candidates candidates(model, block);
  SearchHybrids(candidates);
  candidates.PreferBalance();
  SearchSplits(candidates);
  return candidates.TakeBest();
}

BlockPlan BestWholeHeadHybrid(const CostModel& model, const BlockLoad& block) {
  Candidates candidates(model, block);
  SearchHybrids(candidates);
  return candidates.TakeBest();
}

}  // namespace dsv::layout
