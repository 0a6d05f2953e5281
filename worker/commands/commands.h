// The commands of `dsv-trainer`. This header does not include LibTorch.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dsv::trainer {

struct DeviceFlags {
  std::string device;
  int threads = 0;
};

struct RankFlags {
  DeviceFlags compute = {.device = "cpu"};
  std::optional<int> channel_fd;  // If unset, the rank uses JSON lines on stdin and stdout.
  std::optional<int> store_fd;
  std::string address = "127.0.0.1";
};

// Runs one rank of a job, and ends the process.
[[noreturn]] void RunRank(const RankFlags& flags);

struct WeightFlags {
  std::string checkpoint;
  // "ema" or "trained". An empty value selects the EMA if the checkpoint has one.
  std::string weights;
  // The pretrained model's folder, if it has moved, and any transformers stored outside it.
  std::string model;
  std::string pretrained;
  std::string pretrained_low_noise;
  bool allow_changed_inputs = false;
};

struct ExportFlags {
  WeightFlags source;
  std::string out;
  std::string format = "diffusers";
  std::string dtype = "fp32";
  bool merge_lora = false;
  int64_t max_file_bytes = 5'000'000'000;  // One file's tensors are in memory at a time.
};

struct SampleFlags {
  WeightFlags source;
  DeviceFlags compute = {.device = "auto"};
  std::string out;
  std::optional<std::string> prompt;
  std::optional<std::string> negative_prompt;
  std::optional<std::string> image;
  std::optional<std::string> last_image;
  std::optional<std::string> text_file;
  std::optional<int> frames;
  std::optional<std::string> size;
  std::optional<double> lora_strength;
  std::optional<int> steps;
  std::optional<double> guidance;
  std::optional<double> low_noise_guidance;
  std::optional<double> shift;
  std::optional<std::string> sampler;
  std::optional<uint64_t> seed;
  std::string attention = "dense";
  bool beside = false;
  bool overwrite = false;
};

// On failure, both functions throw a message for the user. Export returns the paths that it wrote.
std::vector<std::string> Export(const ExportFlags& flags);
void Sample(const SampleFlags& flags);

}  // namespace dsv::trainer
