#include "common/data/manifest.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <functional>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/data/clip_list.h"
#include "common/data/json_fields.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int64_t kFormatVersion = 2;
constexpr int64_t kMaxSize = ClipList::kMaxSide;
constexpr int64_t kMaxRepeats = 10'000;
constexpr int64_t kMaxDraws = int64_t{1} << 30;
constexpr int kMaxDepth = 32;
constexpr size_t kFingerprintDigits = 24;

bool IsFingerprint(const std::string& text) {
  return text.size() == kFingerprintDigits &&
         text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

// Whether `field` holds `second` rather than `first`.
bool IsSecond(const JsonField& field, const std::string& first, const std::string& second) {
  const std::string text = field.String();
  if (text != first && text != second) field.Refuse(absl::StrCat(first, ", ", second));
  return text == second;
}

std::string TextOrEmpty(const JsonField& field) { return field.present() ? field.String() : ""; }

std::vector<std::string> Texts(const JsonField& field) {
  std::vector<std::string> texts;
  if (!field.present()) return texts;
  for (const JsonField& element : field.Elements()) texts.push_back(element.String());
  return texts;
}

ClipShape ToShape(const JsonField& field, int64_t channels) {
  const std::vector<int64_t> shape = field.Integers(1, kMaxSize);
  if (shape.size() != 4 || shape[0] != channels) {
    field.Refuse(absl::StrCat("[", channels, ", frames, height, width]"));
  }
  return {shape[1], shape[2], shape[3]};
}

ManifestClip ToClip(const JsonField& field, int64_t channels) {
  const JsonField fps = field["fps"];
  if (fps.present() && fps.Number() < 0) fps.Refuse("0 or more");
  return {.caption = field["caption"].String(),
          .file = field["file"].RelativePath(),
          .shape = ToShape(field["shape"], channels),
          .fps = fps.present() ? fps.Number() : 0};
}

// Reads the fields that do not depend on the clips.
Manifest ToManifest(const JsonField& root) {
  Manifest manifest{
      .space = IsSecond(root["space"], "pixel", "latent") ? DataSpace::kLatent : DataSpace::kPixel,
      .model = TextOrEmpty(root["model"]),
      .channels = root["channels"].Integer(1, kMaxSize),
      .text_dim = root["text_dim"].Integer(1, kMaxSize),
      .text_tokens = root["text_tokens"].Integer(1, kMaxSize),
      .empty_text = root["empty_text"].RelativePath(),
      .trigger = TextOrEmpty(root["trigger"]),
      .clip_tensors = Texts(root["clip_tensors"]),
      .caption_tensors = Texts(root["caption_tensors"])};
  if (const JsonField commit = root["model_commit"]; commit.present()) {
    absl::StrAppend(&manifest.model, "@", commit.String());
  }
  if (const JsonField field = root["stride"]; field.present()) {
    const std::vector<int64_t> stride = field.Integers(1, kMaxSize);
    if (stride.size() != 3) field.Refuse("[frames, height, width]");
    manifest.stride = {stride[0], stride[1], stride[2]};
  }
  return manifest;
}

void ReadSummary(const JsonField& summary, Manifest& manifest) {
  manifest.fingerprint = summary["fingerprint"].String();
  if (!IsFingerprint(manifest.fingerprint)) summary["fingerprint"].Refuse("24 hex digits");
  manifest.training_draws = summary["training_draws"].Integer(1, kMaxDraws);
  manifest.validation_clips = summary["validation_clips"].Integer(0, kMaxDraws);
  manifest.example = ToClip(summary["example"], manifest.channels);
  for (const JsonField& bucket : summary["buckets"].Elements()) {
    manifest.buckets.push_back(
        {ToShape(bucket["shape"], manifest.channels), bucket["clips"].Integer(1, kMaxDraws)});
  }
}

// Parses a manifest and returns its top-level keys. To bound memory, nested lists and objects are
// dropped, except for the summary. At the list of clips, this calls `wants_clips` with the keys so
// far. If that returns false, parsing stops; otherwise each clip is passed to `on_clip`.
json StreamManifest(const fs::path& file, const std::function<bool(const json&)>& wants_clips,
                    const std::function<void(const json&)>& on_clip) {
  struct Enough {};
  using Event = json::parse_event_t;
  json head = json::object();
  std::string key;
  int64_t summary_objects = 0;
  const auto on_event = [&](int depth, Event event, const json& parsed) {
    if (depth > kMaxDepth) throw JsonError(absl::StrCat("nested over ", kMaxDepth, " levels deep"));
    const bool whole =
        event == Event::value || event == Event::object_end || event == Event::array_end;
    if (depth == 1 && event == Event::key) {
      key = parsed.get<std::string>();
      if (key == "clips" && !wants_clips(head)) throw Enough();
    } else if (depth == 1 && whole) {
      head[key] = parsed;
      return false;
    } else if (depth == 2 && whole && key == "clips") {
      on_clip(parsed);
      return false;
    } else if (depth > 1 && event == Event::object_end) {
      // The parser's time is quadratic in the number of objects that it keeps, so limit them.
      if (key == "summary" && ++summary_objects > kMaxSize) {
        throw JsonError(absl::StrCat("its summary has over ", kMaxSize, " entries"));
      }
      return key == "summary";
    } else if (depth > 1 && whole) {
      return key == "clips" || key == "summary" || key == "stride" || key.ends_with("_tensors");
    }
    return true;
  };
  std::ifstream stream(file, std::ios::binary);
  if (!stream) throw JsonError("it cannot be read");
  try {
    std::ignore = json::parse(stream, on_event);
  } catch (const Enough&) {
    return head;
  } catch (const json::exception& error) {
    RefuseSyntax(error);
  } catch (const std::ios_base::failure&) {
    throw JsonError("it cannot be read");
  }
  return head;
}

// Computes from the clips the same summary that `dsv prepare` writes into the manifest.
class ClipCensus {
 public:
  ClipCensus(const fs::path& file, int64_t channels, int64_t max_clips_kept)
      : channels_(channels), max_clips_kept_(max_clips_kept) {
    list_->Lock(file);
    EVP_DigestInit(digest_.get(), EVP_sha256());
  }

  void Add(const json& entry) {
    const JsonField field(entry, absl::StrCat("clips[", count_, "]"));
    const ManifestClip clip = ToClip(field, channels_);
    const bool validation = IsSecond(field["split"], "train", "validation");
    const JsonField repeated = field["repeats"], captions = field["captions"];
    const int64_t repeats = repeated.present() ? repeated.Integer(1, kMaxRepeats) : 1;

    const std::string line =
        absl::StrCat(clip.file, validation ? " validation " : " train ", repeats, "\n");
    EVP_DigestUpdate(digest_.get(), line.data(), line.size());
    ShapeCount& shape = shapes_[clip.shape];
    ++shape.clips;
    if (validation) {
      ++validation_clips_;
    } else {
      training_draws_ += repeats;
      if (training_draws_ > kMaxDraws) {
        throw JsonError(absl::StrCat("with their repeats it has over ", kMaxDraws, " clips"));
      }
      if (shape.training++ == 0) shape.first = clip;
    }
    if (count_++ < max_clips_kept_) {
      const int64_t listed = captions.present() ? std::ssize(captions.Elements()) : 1;
      list_->Add({clip.file, clip.shape, std::max<int64_t>(listed, 1)}, repeats, validation);
    }
  }

  PreparedData Finish(Manifest manifest) {
    if (training_draws_ == 0) throw JsonError("it lists no clip for training");
    manifest.training_draws = training_draws_;
    manifest.validation_clips = validation_clips_;
    std::array<unsigned char, EVP_MAX_MD_SIZE> hash{};
    EVP_DigestFinal(digest_.get(), hash.data(), nullptr);
    manifest.fingerprint = absl::BytesToHexString(
        {reinterpret_cast<const char*>(hash.data()), kFingerprintDigits / 2});
    for (const auto& [shape, count] : shapes_) manifest.buckets.push_back({shape, count.clips});
    const auto merit = [](const auto& entry) {
      const auto& [shape, count] = entry;
      return std::tuple(count.training > 0, shape.frames > 1, count.training, shape);
    };
    manifest.example = std::ranges::max_element(shapes_, {}, merit)->second.first;
    return {std::move(manifest), std::move(list_)};
  }

 private:
  struct ShapeCount {
    int64_t clips = 0;
    int64_t training = 0;
    ManifestClip first;  // The first training clip of that shape.
  };

  int64_t channels_;
  int64_t max_clips_kept_;
  int64_t count_ = 0;
  int64_t training_draws_ = 0;
  int64_t validation_clips_ = 0;
  std::map<ClipShape, ShapeCount> shapes_;
  std::shared_ptr<ClipList> list_ = std::make_shared<ClipList>();
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> digest_{EVP_MD_CTX_new(),
                                                                  EVP_MD_CTX_free};
};

// Returns the path of the clip index that matches the manifest `file`. Returns nullopt if there is
// none, or if the manifest has been edited since it was written.
std::optional<fs::path> FindIndex(const fs::path& folder, const fs::path& file, const json& head) {
  const JsonField summary = JsonField(head)["summary"];
  std::error_code error;
  if (!summary.present() || head.value("bytes", json()) != fs::file_size(file, error)) {
    return std::nullopt;
  }
  const fs::path index = folder / "versions" / (summary["fingerprint"].String() + ".clips");
  return fs::exists(index, error) ? std::optional(index) : std::nullopt;
}

absl::StatusOr<PreparedData> Open(const fs::path& folder, const fs::path& file,
                                  int64_t max_clips_kept) {
  // DSV writes the clips after the other keys, but an editor may have sorted the keys.
  const json head = StreamManifest(
      file,
      [](const json& so_far) {
        return !so_far.contains("format") || !so_far.contains("format_version") ||
               !so_far.contains("channels");
      },
      [](const json&) {});
  const JsonField root(head);
  CheckFormat(root, "dsv-prepared", kFormatVersion);

  if (const std::optional<fs::path> index = FindIndex(folder, file, head)) {
    Manifest manifest = ToManifest(root);
    ReadSummary(root["summary"], manifest);
    DSV_ASSIGN_OR_RETURN(ClipList list, ClipList::OpenIndex(*index, manifest.training_draws +
                                                                        manifest.validation_clips));
    return PreparedData{std::move(manifest), std::make_shared<ClipList>(std::move(list))};
  }
  ClipCensus census(file, root["channels"].Integer(1, kMaxSize), max_clips_kept);
  const json whole = StreamManifest(
      file, [](const json&) { return true; }, [&](const json& clip) { census.Add(clip); });
  if (root["summary"].present() && !whole.contains("clips")) {
    throw JsonError("its index is missing; repeat the `dsv prepare`, which rebuilds it");
  }
  return census.Finish(ToManifest(JsonField(whole)));
}

}  // namespace

absl::StatusOr<PreparedData> OpenPreparedData(const fs::path& folder,
                                              const ManifestOptions& options) {
  std::error_code error;
  fs::path file = folder / "versions" / (options.fingerprint + ".json");
  if (!IsFingerprint(options.fingerprint) || !fs::exists(file, error)) {
    file = folder / "manifest.json";
  }
  if (!fs::exists(file, error) && (!error || error == std::errc::not_a_directory)) {
    return absl::NotFoundError(absl::StrCat(folder.string(), " has no manifest.json"));
  }
  try {
    return Open(folder, file, options.max_clips_kept);
  } catch (const JsonError& fault) {
    return Invalid(file.string(), ": ", fault.what());
  }
}

}  // namespace dsv
