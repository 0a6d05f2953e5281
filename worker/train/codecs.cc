#include "worker/train/codecs.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "common/install_paths.h"
#include "common/subprocess.h"
#include "worker/data/clip_loader.h"
#include "worker/data/errors.h"
#include "worker/data/safetensors.h"

namespace dsv::train {
namespace {

namespace fs = std::filesystem;
using data::OrThrow;

void RunHelper(const std::string& module, const v1::DataSummary& data,
               std::vector<std::string> arguments) {
  if (!data.model().empty()) arguments.insert(arguments.begin(), "--model=" + data.model());
  SpawnOptions command = OrThrow(PythonCommand(module, arguments));
  command.descriptors[STDOUT_FILENO] = STDERR_FILENO;  // Ours may be the channel.
  if (const ExitStatus exit = OrThrow(Subprocess::Spawn(command))->Wait(); !exit.ok()) {
    throw data::JobError(absl::StrCat(module, " ", exit.ToString(), "; its log says why"));
  }
}

}  // namespace

void EncodePrompts(const v1::DataSummary& data, const std::vector<std::string>& prompts,
                   const fs::path& file) {
  std::vector<std::string> arguments = {"--out=" + file.string(), "--"};
  arguments.insert(arguments.end(), prompts.begin(), prompts.end());
  RunHelper("dsv.encode_prompts", data, arguments);
}

Prompt ReadPrompt(const v1::DataSummary& data, int64_t text_width, const fs::path& file,
                  size_t index) {
  return {data::ReadText(file, data.text_tokens(), text_width, absl::StrCat("text.", index)),
          data::ReadText(file, data.text_tokens(), text_width, "empty_text")};
}

void WriteVideo(const v1::DataSummary& data, const at::Tensor& video, const fs::path& file,
                const std::optional<fs::path>& beside) {
  const fs::path undecoded = fs::absolute(file).string() + ".safetensors";
  data::WriteSafetensors(undecoded, {{"video", video.to(at::kFloat)}});
  std::vector<std::string> arguments = {undecoded, "--out=" + file.string()};
  if (data.fps() > 0) arguments.push_back(absl::StrCat("--fps=", data.fps()));
  if (beside) arguments.push_back("--beside=" + beside->string());
  RunHelper("dsv.decode_video", data, arguments);
  fs::remove(undecoded);
}

}  // namespace dsv::train
