// Stands in for dsv-trainer in the daemons' tests: it speaks trainer.proto, keeps its ranks in step
// over the store's socket, checkpoints, resumes, and goes wrong on request. Each loss depends on
// all the steps before it, so a bad resume shows.
//
// The job's name is its script, as words of the form key=value:
//   step_ms=N   how long a step takes
//   hold=N      after step N, wait until the file `go` exists in the job's output
//   until=N     and so after each step up to this one
//   fault=KIND  see Misbehave; it strikes before step `at`, on `rank`, in the first `attempts`
//   bad=ADDRESS a rank whose --address is that dies before its first step
//   best=N      validate on the job's schedule, with the lowest loss at step N
//   diverge=N   every loss from step N on is huge
//   skip=N      every step from N on is skipped
//   check=N     report a gradient check and a named metric every N steps
//   reads=1     fail at the start if the data's manifest is damaged
//   exclusive=1 note in the data folder's `overlaps` if another rank is using the same --address

#include <arpa/inet.h>
#include <fcntl.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <fstream>
#include <iostream>
#include <map>
#include <optional>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/data/job_data.h"
#include "common/run/run_layout.h"
#include "common/run/run_locks.h"
#include "common/run/step_journal.h"
#include "common/system/files.h"
#include "common/system/status_macros.h"
#include "dsv/v1/trainer.pb.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;
namespace pb = google::protobuf;

constexpr int kDenseSteps = 2;
constexpr int kProfileEverySteps = 10;

std::atomic<bool> terminated = false;

class FakeTrainer {
 public:
  explicit FakeTrainer(std::map<std::string, std::string> flags)
      : flags_(std::move(flags)), channel_(std::stoi(flags_["--channel-fd"])), input_(channel_) {
    job_ = NextCommand().start();
    script_ = absl::StrSplit(absl::StrReplaceAll(job_.spec().name(), {{"=", " "}}), ' ');
    journal_.emplace(job_.attempt_folder());
    claim_ = ClaimAttempt(job_.attempt_folder());
    std::signal(SIGTERM, [](int) { terminated = true; });
    std::thread([this] { Listen(); }).detach();
  }

  [[noreturn]] void Run() {
    std::cout << "rank " << job_.rank() << " of " << job_.ranks() << " on " << flags_["--device"]
              << '\n'
              << std::flush;
    if (Number("exclusive", 0) != 0) ClaimAddress();
    if (script_["bad"] == flags_["--address"]) Misbehave("exit");
    if (Number("at", 1) == 0 && IsFaulty()) Misbehave(script_["fault"]);
    Progress(v1::ACTIVITY_LOADING);
    Connect();
    if (Number("reads", 0) != 0) {
      const absl::Status data = InspectJobData(job_.spec()).status();
      if (!data.ok()) Fail(std::string(data.message()), false);
    }
    Resume();
    for (bool stop = false; step_ < job_.spec().steps() && !stop;) {
      Progress(v1::ACTIVITY_TRAINING);
      if (step_ + 1 == Number("at", 1) && IsFaulty()) Misbehave(script_["fault"]);
      Step();
      stop = Agree();
      const bool due = step_ % job_.spec().checkpoint().every_steps() == 0;
      if (stop || due || step_ == job_.spec().steps()) Checkpoint();
      const bool held = step_ >= Number("hold", 0) && step_ <= Number("until", Number("hold", 0));
      while (held && !stop && !Released()) stop = Agree();
    }
    Checkpoint();
    v1::TrainerEvent event;
    event.mutable_finished()->set_step(step_);
    Send(event);
    _exit(0);
  }

 private:
  int64_t Number(const std::string& key, int64_t absent) {
    return script_.contains(key) ? std::stoll(script_[key]) : absent;
  }

  bool IsFaulty() {
    return job_.rank() == Number("rank", 0) && job_.attempt() <= Number("attempts", 1);
  }

  v1::TrainerCommand NextCommand() {
    v1::TrainerCommand command;
    if (!pb::util::ParseDelimitedFromZeroCopyStream(&command, &input_, nullptr)) _exit(1);
    return command;
  }

  [[noreturn]] void Listen() {
    while (true) {
      const v1::TrainerCommand command = NextCommand();
      if (command.has_stop()) stop_ = true;
      if (command.has_layout()) layout_version_ = command.layout().version();
    }
  }

  void Send(const v1::TrainerEvent& event) {
    const bool from_all = event.has_progress() || event.has_finished() || event.has_failed();
    if (job_.rank() == 0 || from_all) pb::util::SerializeDelimitedToFileDescriptor(event, channel_);
  }

  [[noreturn]] void Fail(const std::string& message, bool retryable, bool storage = false) {
    v1::TrainerEvent event;
    event.mutable_failed()->set_message(message);
    event.mutable_failed()->set_retryable(retryable);
    event.mutable_failed()->set_storage(storage);
    Send(event);
    _exit(1);
  }

  void ClaimAddress() {
    const fs::path data = job_.spec().data();
    absl::StatusOr<UniqueFd> lock = LockFile(data / flags_["--address"]);
    if (lock.ok()) return void(lock->Release());
    std::ofstream(data / "overlaps", std::ios::app) << job_.job_id() << '\n';
  }

  void Connect() {
    if (job_.rank() == 0) {
      while (std::ssize(peers_) + 1 < job_.ranks()) {
        peers_.push_back(accept(std::stoi(flags_["--store-fd"]), nullptr, nullptr));
      }
    } else {
      sockaddr_in store{.sin_family = AF_INET, .sin_port = htons(job_.store_port())};
      inet_pton(AF_INET, job_.store_host().c_str(), &store.sin_addr);
      peers_.push_back(socket(AF_INET, SOCK_STREAM, 0));
      if (connect(peers_[0], reinterpret_cast<sockaddr*>(&store), sizeof(store)) != 0) {
        Fail("cannot reach rank 0", true);
      }
    }
    const int on = 1;
    for (const int peer : peers_) setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  }

  // A barrier, which returns whether any rank raised `flag`.
  bool Any(bool flag) {
    const auto tell = [&] {
      for (const int peer : peers_) send(peer, &flag, 1, MSG_NOSIGNAL);
    };
    if (job_.rank() != 0) tell();
    for (const int peer : peers_) {
      char theirs = 0;
      if (read(peer, &theirs, 1) != 1) Fail("a peer was lost", true);
      flag |= theirs != 0;
    }
    if (job_.rank() == 0) tell();
    return flag;
  }

  void Progress(v1::Activity activity) {
    v1::TrainerEvent event;
    event.mutable_progress()->set_activity(activity);
    event.mutable_progress()->set_step(step_);
    event.mutable_progress()->set_marks(++marks_);
    Send(event);
  }

  bool Agree() {
    Progress(v1::ACTIVITY_TRAINING);
    if (terminated) stop_ = true;
    return Any(stop_);
  }

  bool Released() {
    absl::SleepFor(absl::Milliseconds(20));
    return Any(access((job_.spec().output() + "/go").c_str(), F_OK) == 0);
  }

  void Resume() {
    std::vector<std::string> folders(job_.checkpoints().begin(), job_.checkpoints().end());
    folders.push_back(job_.spec().checkpoint().resume_from());
    for (const std::string& folder : folders) {
      if (std::ifstream(folder + "/state") >> step_ >> state_) break;
      const absl::Status present = CheckAttemptFolder(job_.attempt_folder(), job_.folder_token());
      if (!present.ok()) Fail(std::string(present.message()), true, /*storage=*/true);
      if (std::ifstream(folder + "/state") >> step_ >> state_) break;
      step_ = 0;
      state_ = job_.spec().seed();
    }
    saved_step_ = step_;
    v1::TrainerEvent event;
    v1::TrainingStarted& started = *event.mutable_started();
    started.set_resumed_step(step_);
    *started.mutable_model() = job_.spec().model();
    started.set_max_tokens(kTokens);
    v1::AttentionShape& shape = *started.mutable_attention();
    shape.set_blocks(started.model().blocks());
    shape.set_heads(started.model().heads());
    shape.set_head_dim(started.model().head_dim());
    shape.set_element_bytes(4);
    shape.set_max_tokens(kTokens);
    shape.set_clips(1);
    shape.set_passes(1);
    shape.set_group_size(64);
    shape.set_ranks(job_.ranks() / std::max(1, job_.spec().parallel().data_parallel()));
    v1::Calibration& costs = *started.mutable_calibration();
    costs.set_device_name(absl::StrCat("measured in attempt ", job_.attempt()));
    costs.set_dense_seconds_per_pair(1e-8);
    costs.set_sparse_seconds_per_pair(1e-8);
    costs.set_dense_above(1);
    if (job_.has_calibration()) costs = job_.calibration();
    Send(event);
  }

  void Step() {
    absl::SleepFor(absl::Milliseconds(Number("step_ms", 2)));
    ++step_;
    state_ = state_ * 6364136223846793005U + step_;
    v1::TrainerEvent event;
    v1::StepMetrics& metrics = *event.mutable_step();
    metrics.set_step(step_);
    const double rise = step_ >= Number("diverge", step_ + 1) ? 0x1p20 : 0;
    metrics.set_loss(std::ldexp(static_cast<double>(state_), -64) + rise);
    metrics.set_skipped(step_ >= Number("skip", step_ + 1));
    if (script_.contains("best") && step_ % job_.spec().validation().every_steps() == 0) {
      metrics.set_validation_loss(0.5 + 1e-3 * std::abs(step_ - Number("best", 0)) + rise);
    }
    metrics.set_stage(step_ > kDenseSteps ? v1::STAGE_SPARSE : v1::STAGE_DENSE);
    metrics.set_density(step_ > kDenseSteps ? 0.25 : 1);
    metrics.set_layout_version(layout_version_);
    metrics.set_tokens(kTokens);
    metrics.set_step_seconds(0.5);
    metrics.set_learning_rate(0.125);
    if (script_.contains("best") && step_ == 1) metrics.set_initial_validation_loss(0.75);
    if (step_ % Number("check", step_ + 1) == 0) {
      metrics.mutable_gradient_check()->set_cosine(0.875);
      metrics.mutable_gradient_check()->set_prediction_distance(0.25);
      metrics.mutable_gradient_check()->set_target_cosine(0.75);
      (*metrics.mutable_metrics())["checks"] = 1;
    }
    marks_ = 0;
    if (job_.rank() == 0) journal_->Add(metrics);
    Send(event);
    if (step_ % kProfileEverySteps == kDenseSteps) Send(Profile(0.05));
  }

  // The first half of the heads are dense and the rest sparse, so dealing them out in runs is bad.
  v1::TrainerEvent Profile(double low_density) const {
    v1::TrainerEvent event;
    v1::SparsitySnapshot& snapshot = *event.mutable_sparsity();
    snapshot.set_step(step_);
    snapshot.set_stage(v1::STAGE_SPARSE);
    snapshot.set_tokens(kTokens);
    snapshot.set_group_size(64);
    const v1::ModelSpec& model = job_.spec().model();
    while (snapshot.blocks_size() < model.blocks()) {
      v1::BlockSparsity& block = *snapshot.add_blocks();
      for (int index = 0; index < model.heads(); ++index) {
        v1::HeadSparsity& head = *block.add_heads();
        head.set_density(index < model.heads() / 2 ? 0.6 : low_density);
        head.set_sparsity(1 - head.density());
        head.set_kept_mass(0.9);
      }
    }
    return event;
  }

  // As the real trainer does, it waits for storage until it is told to stop.
  void Checkpoint() {
    if (std::exchange(saved_step_, step_) == step_) return;
    v1::TrainerEvent trouble;
    while (true) {
      Progress(v1::ACTIVITY_SAVING);
      const absl::Status status = job_.rank() == 0 ? Write() : absl::OkStatus();
      if (!Any(!status.ok())) break;
      const std::string message =
          status.ok() ? "rank 0 cannot write" : std::string(status.message());
      if (Any(stop_ || job_.storage_patience_seconds() == 0)) Fail(message, true, /*storage=*/true);
      trouble.set_storage_trouble(message);
      Send(trouble);
      absl::SleepFor(absl::Milliseconds(100));
    }
    if (!trouble.has_storage_trouble()) return;
    trouble.set_storage_trouble("");
    Send(trouble);
  }

  absl::Status Write() {
    DSV_RETURN_IF_ERROR(CheckAttemptFolder(job_.attempt_folder(), job_.folder_token()));
    DSV_RETURN_IF_ERROR(journal_->Flush());
    const std::string folder =
        absl::StrFormat("%s/checkpoints/step-%08d", job_.attempt_folder(), step_);
    const std::string partial = folder + kPartialSuffix;
    DSV_RETURN_IF_ERROR(CreateFolder(job_.attempt_folder() + "/checkpoints"));
    DSV_RETURN_IF_ERROR(CreateFolder(partial));
    for (const auto& [name, text] :
         {std::pair("/state", absl::StrCat(step_, " ", state_, "\n")),
          std::pair("/state.json", absl::StrCat(R"({"step": ")", step_, R"("})")),
          std::pair("/checkpoint.json", std::string("{}"))}) {
      DSV_ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(partial + name, O_WRONLY | O_CREAT));
      if (!WriteAll(file.get(), text)) return FileError("write", partial + name);
    }
    std::error_code ignored;
    fs::remove_all(folder, ignored);
    DSV_RETURN_IF_ERROR(RenameDurably(partial, folder));
    DSV_RETURN_IF_ERROR(CheckAttemptFolder(job_.attempt_folder(), job_.folder_token()));
    ReportCheckpoint(folder);
    return absl::OkStatus();
  }

  void ReportCheckpoint(const std::string& folder) {
    v1::TrainerEvent event;
    event.mutable_checkpoint()->set_step(step_);
    event.mutable_checkpoint()->set_path(folder);
    Send(event);
  }

  void Misbehave(const std::string& fault) {
    if (fault == "exit") {
      std::cerr << "out of luck\n";
      _exit(3);
    }
    if (fault == "fatal") {
      for (const int peer : peers_) close(peer);  // Its peers' errors arrive before its own.
      absl::SleepFor(absl::Milliseconds(20));
      Fail("the data is bad; prepare it again", false);
    }
    if (fault == "garbage") WriteAll(channel_, std::string(64, '\xff'));
    if (fault == "child" && fork() == 0) execlp("sleep", "sleep", "600", nullptr);
    if (fault == "child") _exit(3);
    if (fault == "sleep" || fault == "garbage") absl::SleepFor(absl::InfiniteDuration());
    while (fault == "spin") absl::SleepFor(absl::Microseconds(1));
    if (fault == "read") {  // As a large model is loaded: slowly, and without a word.
      std::string megabyte(1 << 20, 0);
      for (int count = 0; count < 30; ++count) {
        std::ifstream("/dev/zero").read(megabyte.data(), std::ssize(megabyte));
        absl::SleepFor(absl::Milliseconds(150));
      }
    }
    if (fault == "flood") {
      std::cout << "\x1b[2J\xff" << std::string(100'000, 'x') << '\n';
      for (int line = 0; line < 50'000; ++line) std::cout << "line " << line << '\n';
      std::cout.flush();
    }
    if (fault == "lies") {
      Send(Profile(std::nan("")));
      v1::TrainerEvent ragged = Profile(0.1);
      ragged.mutable_sparsity()->mutable_blocks(0)->mutable_heads()->RemoveLast();
      Send(ragged);
      ReportCheckpoint(job_.attempt_folder() + "/../../../data");
    }
  }

  static constexpr int64_t kTokens = 8192;

  std::map<std::string, std::string> flags_;
  int channel_;
  pb::io::FileInputStream input_;
  v1::RankAssignment job_;
  std::map<std::string, std::string> script_;
  std::vector<int> peers_;
  int64_t step_ = 0;
  int64_t saved_step_ = 0;
  int64_t marks_ = 0;
  std::optional<StepJournal> journal_;
  UniqueFd claim_;
  uint64_t state_ = 0;
  std::atomic<bool> stop_ = false;
  std::atomic<int64_t> layout_version_ = 0;
};

}  // namespace
}  // namespace dsv

int main(int argc, char** argv) {
  std::map<std::string, std::string> flags;
  for (int index = 1; index + 1 < argc; index += 2) flags[argv[index]] = argv[index + 1];
  dsv::FakeTrainer(flags).Run();
}
