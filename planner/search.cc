#include "planner/search.h"

#include "planner/hybrid_search.h"
#include "planner/split_search.h"

namespace dsv::planner {

BlockPlan BestLayout(const CostModel& model, const v1::BlockSparsity& block) {
  Contest contest(model, block);
  // Splits usually win, and a strong leader lets most hybrids be dismissed without pricing.
  SearchSplits(contest);
  SearchHybrids(contest);
  return contest.TakeWinner();
}

BlockPlan BestWholeHeadHybrid(const CostModel& model, const v1::BlockSparsity& block) {
  Contest contest(model, block);
  SearchHybrids(contest);
  return contest.TakeWinner();
}

}  // namespace dsv::planner
