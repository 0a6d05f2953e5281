#include "worker/sample/solver.h"

#include <ATen/ATen.h>

#include <cmath>
#include <utility>
#include <vector>

#include "models/timesteps.h"

namespace dsv::trainer {
namespace {

constexpr double kTimesteps = 1000;

class Euler : public Solver {
 public:
  Euler(int steps, double shift) : steps_(steps), shift_(shift) {}

  double Sigma(int step) const override {
    return ShiftedSigma(1 - static_cast<double>(step) / steps_, shift_);
  }

  at::Tensor Step(int step, const at::Tensor& x, const at::Tensor& flow) override {
    return x.add(flow, Sigma(step + 1) - Sigma(step));
  }

 private:
  int steps_;
  double shift_;
};

// UniPC (Zhao et al., 2023): a second-order predictor-corrector that works on predictions of the
// clean video, with B(h) = exp(h) - 1. The corrector needs no extra model call.
class UniPc : public Solver {
 public:
  UniPc(int steps, double shift) {
    for (int step = 0; step < steps; ++step) {
      sigmas_.push_back(ShiftedSigma(std::lerp(1, 1 / kTimesteps, 1.0 * step / steps), shift));
    }
    sigmas_[0] -= 1e-6;  // Pure noise has no finite signal-to-noise ratio.
    sigmas_.push_back(0);
  }

  // Wan's pipelines pass integer timesteps to the model.
  double Sigma(int step) const override {
    return std::floor(sigmas_[step] * kTimesteps) / kTimesteps;
  }

  at::Tensor Step(int step, const at::Tensor& x, const at::Tensor& flow) override {
    at::Tensor clean = x.sub(flow, sigmas_[step]);
    if (sigmas_[step + 1] == 0) return clean;
    last_x_ = step == 0 ? x : Corrected(step, clean);
    earlier_clean_ = std::exchange(last_clean_, clean);
    at::Tensor estimate = clean;
    if (step > 0) estimate = clean.add(earlier_clean_ - clean, 0.5 / Ratio(step));
    return Advance(step, estimate);
  }

 private:
  double LogSignalToNoise(int step) const { return std::log((1 - sigmas_[step]) / sigmas_[step]); }
  double Length(int step) const { return LogSignalToNoise(step + 1) - LogSignalToNoise(step); }
  // Returns the offset of the previous step's start, in units of this step's length.
  double Ratio(int step) const { return -Length(step - 1) / Length(step); }

  // Takes `step` from last_x_, assuming that the clean video stays equal to `estimate`.
  at::Tensor Advance(int step, const at::Tensor& estimate) const {
    return (last_x_ * (sigmas_[step + 1] / sigmas_[step]))
        .sub(estimate, (1 - sigmas_[step + 1]) * std::expm1(-Length(step)));
  }

  // Recomputes the step before `step`, now that the prediction at its end is known.
  at::Tensor Corrected(int step, const at::Tensor& clean) const {
    const at::Tensor change = clean - last_clean_;
    if (step == 1) return Advance(0, last_clean_.add(change, 0.5));
    const double h = -Length(step - 1);
    const double ratio = Ratio(step - 1);
    const double phi = std::expm1(h) / h - 1;
    const double first = phi / std::expm1(h);
    const double second = 2 * (phi / h - 0.5) / std::expm1(h);
    const double of_earlier = (first - second) / (1 - ratio);
    return Advance(step - 1, last_clean_.add(earlier_clean_ - last_clean_, of_earlier / ratio)
                                 .add(change, first - of_earlier));
  }

  std::vector<double> sigmas_;
  at::Tensor last_x_, last_clean_, earlier_clean_;
};

}  // namespace

std::unique_ptr<Solver> MakeSolver(const std::string& name, int steps, double shift) {
  if (name == "unipc") return std::make_unique<UniPc>(steps, shift);
  return std::make_unique<Euler>(steps, shift);
}

}  // namespace dsv::trainer
