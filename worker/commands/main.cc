// dsv-trainer: one rank of a training job, or a tool that reads a checkpoint.

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <exception>
#include <functional>
#include <iostream>
#include <string>

#include "common/job/sample_size.h"
#include "common/run/run_layout.h"
#include "common/system/log.h"
#include "common/system/printable.h"
#include "common/system/version.h"
#include "worker/commands/commands.h"

namespace dsv::trainer {
namespace {

constexpr int kWrongCall = 2;

// Turns a function that returns a status into a validator for a command-line option.
std::function<std::string(const std::string&)> Accepting(
    std::function<absl::Status(const std::string&)> check) {
  return [check = std::move(check)](const std::string& value) {
    return std::string(check(value).message());
  };
}

void AddDeviceFlags(CLI::App& app, DeviceFlags& flags) {
  app.add_option("--device", flags.device, "cpu, cuda:INDEX or auto")->capture_default_str();
  app.add_option("--threads", flags.threads, "CPU threads; by default one for each core")
      ->check(CLI::Range(1, 4096));
}

void AddWeightFlags(CLI::App& app, WeightFlags& flags) {
  app.add_option("RUN", flags.checkpoint,
                 "A checkpoint's folder. `dsv` also takes a run's folder or a job's id, which "
                 "stand for the newest checkpoint, or for a sound one if the run has diverged")
      ->required()
      ->check(CLI::ExistingDirectory);
  // `dsv` replaces this flag with the checkpoint's path, so it is declared here only for --help.
  app.add_flag_callback(
      "--best", [] { throw CLI::ValidationError("--best works only through `dsv`"); },
      "Take the run's checkpoint with the lowest validation loss");
  app.add_option("--weights", flags.weights,
                 "The weights to use; by default their moving average (ema), if the job kept one")
      ->check(CLI::IsMember({"ema", "trained"}));
  app.add_option("--model", flags.model, "The pretrained pipeline's folder, if it has moved")
      ->check(CLI::ExistingDirectory);
  app.add_option("--pretrained", flags.pretrained, "The base transformer, if it is not --model's")
      ->check(CLI::ExistingPath);
  app.add_option("--pretrained-low-noise", flags.pretrained_low_noise,
                 "Wan 2.2's low-noise base transformer, if it is not --model's")
      ->check(CLI::ExistingPath);
  app.add_flag("--allow-changed-inputs", flags.allow_changed_inputs,
               "Apply a LoRA to base weights other than those it was trained on");
}

CLI::App& AddExport(CLI::App& parent, ExportFlags& flags) {
  CLI::App& app = *parent.add_subcommand(
      "export", "Write a folder that diffusers loads; for a LoRA job, one that ComfyUI loads too");
  AddWeightFlags(app, flags.source);
  app.add_option("--out", flags.out, "A new or empty folder, or a new .safetensors file")
      ->required()
      ->check(Accepting(CheckOutputName));
  app.add_option("--format", flags.format, "comfyui writes only the files for ComfyUI")
      ->check(CLI::IsMember({"diffusers", "comfyui"}))
      ->capture_default_str();
  app.add_option("--dtype", flags.dtype, "The type of the weight matrices")
      ->check(CLI::IsMember({"fp32", "bf16"}))
      ->capture_default_str();
  app.add_flag("--merge-lora", flags.merge_lora, "Write a whole model with the LoRA added in");
  app.add_option("--max-file-size", flags.max_file_bytes,
                 "Split a larger model into several files (default 5GB)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  app.footer(
      "Examples:\n  dsv export run/ --out model/\n"
      "  dsv export run/ --out merged/ --merge-lora --dtype bf16");
  return app;
}

CLI::App& AddSample(CLI::App& parent, SampleFlags& flags) {
  CLI::App& app = *parent.add_subcommand("sample", "Generate a video");
  AddWeightFlags(app, flags.source);
  AddDeviceFlags(app, flags.compute);
  app.add_option("--out", flags.out, "An .mp4 file, or a .safetensors file to skip decoding")
      ->required()
      ->check(Accepting(CheckOutputName));
  CLI::Option* prompt =
      app.add_option("--prompt", flags.prompt, "The prompt; by default a training clip's caption");
  app.add_flag("--overwrite", flags.overwrite, "Replace whatever file is at --out");
  CLI::Option* negative = app.add_option("--negative-prompt", flags.negative_prompt,
                                         "The negative prompt; by default the job's or model's");
  CLI::Option* image =
      app.add_option("--image", flags.image, "The video's first frame")->check(CLI::ExistingFile);
  app.add_option("--last-image", flags.last_image, "The video's last frame")
      ->check(CLI::ExistingFile)
      ->needs(image);
  app.add_option("--encoded-prompt", flags.text_file, "A file from `python -m dsv.encode_prompts`")
      ->check(CLI::ExistingFile)
      ->excludes(prompt, negative, image);
  app.add_option("--frames", flags.frames,
                 "The number of frames; by default the job's, or a typical training clip's")
      ->check(CLI::Range(1, 4096));
  app.add_option("--size", flags.size,
                 "WIDTHxHEIGHT in pixels; by default the job's, or a typical training clip's")
      ->check(Accepting([](const std::string& size) {
        v1::SamplesSpec settings;
        settings.set_size(size);
        return CheckSampleSize(settings);
      }));
  app.add_option("--lora-strength", flags.lora_strength,
                 "Scales the LoRA's effect: 0 is the base model, and the default is 1")
      ->check(CLI::Range(-10.0, 10.0));
  app.add_option("--steps", flags.steps,
                 "Denoising steps; by default the job's samples.denoising_steps")
      ->check(CLI::Range(1, 1000));
  app.add_option("--guidance", flags.guidance,
                 "The classifier-free guidance scale (1 is off); by default the job's or model's")
      ->check(CLI::Range(0.0, 100.0));
  app.add_option("--low-noise-guidance", flags.low_noise_guidance,
                 "The guidance scale for Wan 2.2's low-noise transformer")
      ->check(CLI::Range(0.0, 100.0));
  app.add_option("--sampler", flags.sampler, "The solver; by default the job's or model's")
      ->check(CLI::IsMember({"euler", "unipc"}));
  app.add_option("--shift", flags.shift, "The timestep shift; by default the job's or model's")
      ->check(CLI::Range(0.01, 100.0));
  app.add_option("--seed", flags.seed,
                 "Fixes the noise; by default the job's samples.seed, or else its seed");
  app.add_option("--attention", flags.attention,
                 "dsv samples with the sparse attention that the job was trained with")
      ->check(CLI::IsMember({"dense", "dsv"}))
      ->capture_default_str();
  app.add_flag("--beside", flags.beside, "Show a typical training clip to the right of the video");
  app.footer(
      "Examples:\n  dsv sample run/ --prompt 'a bird turns its head' --out bird.mp4\n"
      "  dsv sample run/ --attention dsv --beside --out compared.mp4");
  return app;
}

int Main(int argc, char** argv) {
  CLI::App app("Runs one rank of a training job. dsv-worker starts it.", "dsv-trainer");
  app.set_version_flag("--version", "dsv-trainer " + std::string(Version()));
  app.require_subcommand(0, 1);
  RankFlags rank;
  bool json_channel = false;
  CLI::Option* channel =
      app.add_option("--channel-fd", rank.channel_fd, "A socket that speaks trainer.proto");
  app.add_flag("--json-channel", json_channel,
               "Exchange those messages as JSON lines on stdin and stdout")
      ->excludes(channel);
  app.add_option("--store-fd", rank.store_fd, "For rank 0: a listening socket for the rendezvous");
  app.add_option("--address", rank.address, "Where peers reach this rank")->capture_default_str();
  AddDeviceFlags(app, rank.compute);
  ExportFlags export_flags;
  const CLI::App& exporting = AddExport(app, export_flags);
  SampleFlags sample_flags;
  const CLI::App& sampling = AddSample(app, sample_flags);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty() && !rank.channel_fd && !json_channel) {
      throw CLI::RequiredError("--channel-fd or --json-channel");
    }
  } catch (const CLI::ParseError& error) {
    // Users run these subcommands through `dsv`, so the help shows that name.
    if (!app.get_subcommands().empty()) app.name("dsv");
    return app.exit(error) == 0 ? EXIT_SUCCESS : kWrongCall;
  }

  InitLog({.program = "dsv-trainer"});
  if (app.get_subcommands().empty()) RunRank(rank);
  std::vector<std::string> written = {sample_flags.out};
  try {
    if (exporting) written = Export(export_flags);
    if (sampling) Sample(sample_flags);
  } catch (const std::exception& error) {
    std::cerr << "error: " << Printable(error.what()) << "\n";
    return EXIT_FAILURE;
  }
  for (const std::string& path : written) std::cout << "Wrote " << Printable(path) << "\n";
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace dsv::trainer

int main(int argc, char** argv) { return dsv::trainer::Main(argc, argv); }
