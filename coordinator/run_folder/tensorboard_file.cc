#include "coordinator/run_folder/tensorboard_file.h"

#include <fcntl.h>

#include <bit>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/system/status_macros.h"
#include "coordinator/run_folder/tensorboard_event.pb.h"

namespace dsv::coordinator {
namespace {

static_assert(std::endian::native == std::endian::little, "records are little-endian");

template <typename Integer>
std::string BytesOf(Integer value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string MaskedChecksum(const std::string& bytes) {
  constexpr uint32_t kCastagnoli = 0x82f63b78;
  constexpr uint32_t kMask = 0xa282ead8;
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc % 2 * kCastagnoli);
  }
  return BytesOf<uint32_t>(std::rotr(~crc, 15) + kMask);
}

// Returns a TFRecord: the length and then the payload, each followed by a masked CRC-32C.
std::string FrameRecord(const std::string& payload) {
  const std::string length = BytesOf<uint64_t>(payload.size());
  return length + MaskedChecksum(length) + payload + MaskedChecksum(payload);
}

void AddScalar(tensorboard::Summary& summary, const std::string& tag, double value) {
  tensorboard::Summary::Value& entry = *summary.add_value();
  entry.set_tag(tag);
  entry.set_simple_value(static_cast<float>(value));
}

tensorboard::Summary Summarize(const v1::StepMetrics& step) {
  tensorboard::Summary summary;
  const auto add = [&](const std::string& tag, double value) { AddScalar(summary, tag, value); };
  if (!step.skipped()) {
    add("loss/train", step.loss());
    add("optimizer/gradient_norm", step.gradient_norm());
  }
  if (step.has_validation_loss()) add("loss/validation", step.validation_loss());
  if (step.has_predictor_loss()) add("loss/predictor", step.predictor_loss());
  add("optimizer/learning_rate", step.learning_rate());
  add("attention/density", step.density());
  if (step.has_attention_error()) add("attention/error", step.attention_error());
  if (const v1::GradientCheck& check = step.gradient_check(); step.has_gradient_check()) {
    add("gradient_check/cosine", check.cosine());
    add("gradient_check/prediction_distance", check.prediction_distance());
    if (check.has_target_cosine()) add("gradient_check/target_cosine", check.target_cosine());
  }
  for (const auto& [name, value] : step.metrics()) add("metrics/" + name, value);
  add("attention/layout_version", step.layout_version());
  add("speed/step_seconds", step.step_seconds());
  if (step.step_seconds() > 0) add("speed/tokens_per_second", step.tokens() / step.step_seconds());
  return summary;
}

}  // namespace

absl::Status TensorBoardFile::Append(const v1::StepMetrics& step, absl::Time now) {
  tensorboard::Event event;
  event.set_wall_time(absl::ToDoubleSeconds(now - absl::UnixEpoch()));
  event.set_step(step.has_initial_validation_loss() ? step.step() - 1 : step.step());
  std::string records;
  if (!file_.valid()) {
    DSV_RETURN_IF_ERROR(CreateFolder(folder_));
    // TensorBoard reads a folder's files in the order of their names.
    const std::string name = absl::StrFormat(
        "events.out.tfevents.%.6f.dsv", absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
    DSV_ASSIGN_OR_RETURN(file_, OpenFile(folder_ / name, O_WRONLY | O_CREAT | O_EXCL));
    event.set_file_version("brain.Event:2");
    records += FrameRecord(event.SerializeAsString());
    event.mutable_session_log()->set_status(tensorboard::SessionLog::STATUS_START);
    records += FrameRecord(event.SerializeAsString());
  }
  if (step.has_initial_validation_loss()) {
    AddScalar(*event.mutable_summary(), "loss/validation", step.initial_validation_loss());
    records += FrameRecord(event.SerializeAsString());
    event.set_step(step.step());
  }
  *event.mutable_summary() = Summarize(step);
  records += FrameRecord(event.SerializeAsString());
  if (WriteAll(file_.get(), records)) return absl::OkStatus();
  absl::Status error = FileError("write to", folder_);
  file_.Reset();  // Readers stop at a partial record, so the next step starts a new file.
  return error;
}

}  // namespace dsv::coordinator
