#include "worker/sample/codecs.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "common/install_paths.h"
#include "common/subprocess.h"
#include "worker/data/clip_loader.h"
#include "worker/engine/device.h"
#include "worker/io/errors.h"
#include "worker/io/safetensors.h"

namespace dsv::trainer {

namespace fs = std::filesystem;

void Codecs::RunHelper(const std::string& module, std::vector<std::string> arguments) const {
  if (!data_.model().empty()) {
    ReleaseCachedMemory(device_);
    arguments.insert(arguments.begin(), {"--model=" + data_.model(), "--device=" + device_.str()});
  }
  SpawnOptions command = OrThrow(PythonCommand(module, arguments));
  command.descriptors[STDOUT_FILENO] = STDERR_FILENO;  // Ours may be the channel.
  if (const ExitStatus exit = OrThrow(Subprocess::Spawn(command))->Wait(); !exit.ok()) {
    throw JobError(absl::StrCat(module, " ", exit.ToString(), "; its log says why"));
  }
}

void Codecs::EncodePrompts(const std::vector<std::string>& prompts, const fs::path& file) const {
  std::vector<std::string> arguments = {"--out=" + file.string(), "--"};
  arguments.insert(arguments.end(), prompts.begin(), prompts.end());
  RunHelper("dsv.encode_prompts", arguments);
}

Prompt Codecs::ReadPrompt(const fs::path& file, size_t index, int64_t text_width) const {
  return {ReadText(file, data_.text_tokens(), text_width, absl::StrCat("text.", index)),
          ReadText(file, data_.text_tokens(), text_width, "empty_text")};
}

void Codecs::WriteVideo(const at::Tensor& video, const fs::path& file,
                        const std::optional<fs::path>& beside) const {
  const fs::path undecoded = fs::absolute(file).string() + ".safetensors";
  WriteSafetensors(undecoded, {{"video", video.to(at::kFloat)}});
  std::vector<std::string> arguments = {undecoded, "--out=" + file.string(), "--enlarge"};
  if (data_.fps() > 0) arguments.push_back(absl::StrCat("--fps=", data_.fps()));
  if (beside) arguments.push_back("--beside=" + beside->string());
  RunHelper("dsv.decode_video", arguments);
  fs::remove(undecoded);
}

}  // namespace dsv::trainer
