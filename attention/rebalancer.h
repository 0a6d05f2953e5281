// Keeps a layout suited to the heads' densities from inside the ranks, with no coordinator.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attention/exchange/network.h"
#include "attention/layout/rebalance.h"
#include "attention/sparsity/controller.h"

namespace dsv::attention {

// Every rank of a context-parallel group makes the same calls.
class Rebalancer {
 public:
  struct Options {
    layout::Costs costs;
    layout::Links links;
    int64_t kept_row_bytes = 0;
  };

  struct Step {
    int64_t number = 0;
    layout::TimedStep timed;
    bool heads_changed = false;
    std::vector<double> band_shares;
  };

  // `controller` and `network` must outlive this.
  Rebalancer(const sparsity::Controller& controller, const Network& network, const Options& options)
      : controller_(controller), network_(network), options_(options) {}

  // After each step. If another layout gains enough, or the last change made steps slower, it
  // replaces `current`, says so in `notes` and returns true.
  bool Update(const Step& step, layout::Layout& current, std::vector<std::string>& notes);

 private:
  // A change whose effect has yet to be judged.
  struct Trial {
    layout::Layout previous;
    std::vector<layout::TimedStep> steps_before;
    double predicted_gain = 0;
  };

  bool TrialFailed() const;
  layout::CostModel Model(const std::vector<double>& band_shares) const;
  layout::Layout Share(const layout::Layout& first_ranks) const;

  const sparsity::Controller& controller_;
  const Network& network_;
  Options options_;
  std::optional<int64_t> changed_step_;
  std::optional<double> gain_missed_;     // What the search last failed to gain for these heads.
  std::vector<layout::TimedStep> steps_;  // The newest under the current layout.
  std::optional<Trial> trial_;
  double refuted_gain_ = 0;  // Known to the first rank.
};

}  // namespace dsv::attention
