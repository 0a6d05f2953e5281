#include "client/format.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/time/time.h>

#include <algorithm>
#include <cmath>

#include "common/job/job_spec.h"
#include "common/job/program.h"
#include "common/system/printable.h"

namespace dsv::client {
namespace {

using Rows = std::vector<std::vector<std::string>>;

// Turns "JOB_STATE_RUNNING" into "running", for example.
std::string LastWord(const std::string& enum_name) {
  if (enum_name.empty()) return "unknown";
  return absl::AsciiStrToLower(enum_name.substr(enum_name.rfind('_') + 1));
}

std::string FormatTime(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromUnixSeconds(time.seconds()),
                          absl::LocalTimeZone());
}

size_t CountCharacters(const std::string& utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string FirstLine(const std::string& text) { return text.substr(0, text.find('\n')); }

std::string StepOf(const v1::Job& job) {
  if (IsProgram(job.spec()) && !job.has_training()) return "-";
  return absl::StrCat(job.last_step().step(), "/", job.spec().steps());
}

void AddLastStep(const v1::StepMetrics& step, Rows& rows) {
  rows.push_back({"Loss", absl::StrFormat("%.4f", step.loss())});
  rows.push_back(
      {"Attention", absl::StrFormat("%s, density %.3f, layout %d", StageName(step.stage()),
                                    step.density(), step.layout_version())});
  rows.push_back({"Step time", absl::StrFormat("%.3g s", step.step_seconds())});
}

std::vector<std::string> HeadTable(const v1::SparsitySnapshot& snapshot,
                                   double (v1::HeadSparsity::*statistic)() const) {
  Rows rows = {{"head"}};
  for (int head = 0; head < snapshot.blocks(0).heads_size(); ++head) {
    rows[0].push_back(absl::StrCat(head));
  }
  for (const v1::BlockSparsity& block : snapshot.blocks()) {
    std::vector<std::string> row = {absl::StrCat("block ", rows.size() - 1)};
    for (const v1::HeadSparsity& head : block.heads()) {
      row.push_back(absl::StrFormat("%.3f", (head.*statistic)()));
    }
    rows.push_back(std::move(row));
  }
  return AlignColumns(std::move(rows));
}

}  // namespace

std::string FormatDuration(double seconds) {
  const int64_t whole = std::isfinite(seconds) ? std::llround(std::clamp(seconds, 0.0, 1e15)) : 0;
  if (whole < 60) return absl::StrFormat("%ds", whole);
  if (whole < 3600) return absl::StrFormat("%dm %02ds", whole / 60, whole % 60);
  if (whole < 86400) return absl::StrFormat("%dh %02dm", whole / 3600, whole / 60 % 60);
  return absl::StrFormat("%dd %02dh", whole / 86400, whole / 3600 % 24);
}

std::string FormatCount(int64_t count) {
  const auto number = static_cast<double>(count);
  if (number >= 1e9) return absl::StrFormat("%.1fB", number / 1e9);
  if (number >= 1e6) return absl::StrFormat("%.1fM", number / 1e6);
  if (number >= 1e3) return absl::StrFormat("%.1fK", number / 1e3);
  return absl::StrCat(count);
}

std::string FormatBytes(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? absl::StrFormat("%.0f MiB", mebibytes)
                          : absl::StrFormat("%.1f GiB", mebibytes / 1024);
}

std::string Plural(int64_t count, const std::string& noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string StateName(v1::JobState state) { return LastWord(v1::JobState_Name(state)); }

std::string StageName(v1::Stage stage) { return LastWord(v1::Stage_Name(stage)); }

std::string DescribeModel(const v1::TrainingStarted& training) {
  if (const v1::AttentionShape& shape = training.attention(); !training.has_model()) {
    if (!training.has_attention()) return "a program's own model";
    return absl::StrFormat("a program's own model: %s of %s, up to %d tokens a clip",
                           Plural(shape.blocks(), "block"), Plural(shape.heads(), "head"),
                           shape.max_tokens());
  }
  const v1::ModelSpec& model = training.model();
  return absl::StrFormat("%s: %s of %s, %s parameters, up to %d tokens a clip",
                         model.pretrained().empty() ? model.preset() : model.pretrained(),
                         Plural(model.blocks(), "block"), Plural(model.heads(), "head"),
                         FormatCount(training.parameters()), training.max_tokens());
}

std::vector<std::string> AlignColumns(Rows rows) {
  std::vector<size_t> widths;
  for (std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      widths[i] = std::max(widths[i], CountCharacters(row[i]));
    }
  }
  std::vector<std::string> lines;
  for (std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) row[i].append(widths[i] - CountCharacters(row[i]), ' ');
    absl::StripTrailingAsciiWhitespace(&lines.emplace_back(absl::StrJoin(row, "  ")));
  }
  return lines;
}

std::string FormatLogLine(const v1::LogLine& line) {
  return absl::StrFormat("[attempt %d, rank %d] %s", line.attempt(), line.rank(), line.text());
}

std::vector<std::string> JobFileLines(const v1::JobSpec& spec) {
  return absl::StrSplit(JobSpecToYaml(spec), '\n', absl::SkipEmpty());
}

std::vector<std::string> JobTable(const std::vector<v1::Job>& jobs) {
  Rows rows = {{"JOB", "NAME", "STATE", "STEP", "LOSS", "DENSITY", "RANKS", "SUBMITTED", "REASON"}};
  for (const v1::Job& job : jobs) {
    const bool stepped = job.has_last_step();
    const int ranks =
        job.placements().empty() ? job.spec().parallel().ranks() : job.placements_size();
    rows.push_back(
        {job.job_id(), job.spec().name().empty() ? "-" : job.spec().name(), StateName(job.state()),
         StepOf(job), stepped ? absl::StrFormat("%.4f", job.last_step().loss()) : "-",
         stepped ? absl::StrFormat("%.3f", job.last_step().density()) : "-", absl::StrCat(ranks),
         FormatTime(job.create_time()), FirstLine(job.state_reason())});
  }
  return AlignColumns(std::move(rows));
}

std::vector<std::string> JobDetails(const v1::Job& job) {
  Rows rows = {{"Job", job.job_id()}};
  const auto add_if = [&](bool present, const std::string& label, const std::string& value) {
    if (present) rows.push_back({label, value});
  };
  add_if(!job.spec().name().empty(), "Name", job.spec().name());
  add_if(!job.owner().empty(), "Owner", job.owner());
  rows.push_back({"State", StateName(job.state())});
  add_if(!job.state_reason().empty(), "Reason", job.state_reason());
  add_if(!job.divergence().empty() && !job.has_end_time(), "Diverged", job.divergence());
  rows.push_back({"Step", StepOf(job)});
  if (job.has_last_step()) AddLastStep(job.last_step(), rows);
  add_if(job.has_seconds_left(), "Time left", FormatDuration(job.seconds_left()));
  add_if(job.has_training(), "Model", DescribeModel(job.training()));
  add_if(job.spec().has_recipe(), "Recipe", job.spec().recipe());
  add_if(IsProgram(job.spec()), "Program", absl::StrJoin(job.spec().program().command(), " "));
  for (const v1::DatasetSpec& dataset : DatasetsOf(job.spec())) {
    add_if(!dataset.data().empty(), "Data", dataset.data());
  }
  rows.push_back({"Output", job.spec().output()});
  rows.push_back({"Submitted", FormatTime(job.create_time())});
  add_if(job.has_start_time(), "Started", FormatTime(job.start_time()));
  add_if(job.has_end_time(), "Ended", FormatTime(job.end_time()));
  add_if(job.attempt() > 0, "Attempt", absl::StrCat(job.attempt()));
  for (int rank = 0; rank < job.placements_size(); ++rank) {
    const v1::RankPlacement& place = job.placements(rank);
    rows.push_back(
        {absl::StrCat("Rank ", rank), absl::StrCat(place.worker_id(), ", slot ", place.slot())});
  }
  for (const v1::Checkpoint& checkpoint : job.checkpoints()) {
    rows.push_back({"Checkpoint", absl::StrCat(checkpoint.path(), " (step ", checkpoint.step(),
                                               checkpoint.best() ? ", best" : "",
                                               checkpoint.unsound() ? ", unsound" : "", ")")});
  }
  return AlignColumns(std::move(rows));
}

std::vector<std::string> WorkerTable(const std::vector<v1::Worker>& workers) {
  Rows rows = {{"WORKER", "STATE", "ADDRESS", "SLOT", "DEVICE", "MEMORY", "BUSY", "JOB"}};
  std::vector<std::string> notes;
  for (const v1::Worker& worker : workers) {
    const bool aside = worker.state() == v1::WORKER_STATE_SET_ASIDE;
    const std::string state = aside ? "set-aside" : LastWord(v1::WorkerState_Name(worker.state()));
    if (aside) {
      notes.push_back(worker.worker_id() + " is set aside: " + FirstLine(worker.state_reason()));
    } else if (!worker.state_reason().empty()) {
      notes.push_back(worker.worker_id() + ": " + FirstLine(worker.state_reason()));
    }
    for (int index = 0; index < worker.slots_size(); ++index) {
      const v1::Slot& slot = worker.slots(index);
      rows.push_back(
          {worker.worker_id(), state, worker.address(), absl::StrCat(index), slot.device_name(),
           FormatBytes(slot.memory_bytes()),
           slot.has_utilization() ? absl::StrFormat("%.0f%%", 100 * slot.utilization()) : "-",
           slot.job_id().empty() ? "-" : slot.job_id()});
    }
  }
  std::vector<std::string> lines = AlignColumns(std::move(rows));
  lines.insert(lines.end(), notes.begin(), notes.end());
  return lines;
}

std::vector<std::string> SparsityTables(const v1::JobSparsity& sparsity) {
  const v1::SparsitySnapshot& snapshot = sparsity.snapshot();
  if (snapshot.blocks().empty()) return {"No head has been profiled yet."};
  std::vector<std::string> lines = {absl::StrFormat("Step %d, %s stage, %d tokens: %s",
                                                    snapshot.step(), StageName(snapshot.stage()),
                                                    snapshot.tokens(), SummarizeHeads(snapshot))};
  const auto add = [&](const std::string& title, const std::vector<std::string>& table) {
    lines.insert(lines.end(), {"", title});
    lines.insert(lines.end(), table.begin(), table.end());
  };
  add("Sparsity: one minus the share of keys that hold 90% of attention mass",
      HeadTable(snapshot, &v1::HeadSparsity::sparsity));
  add("Density: the share of keys attended", HeadTable(snapshot, &v1::HeadSparsity::density));
  add("Error: how far the output is from exact attention's",
      HeadTable(snapshot, &v1::HeadSparsity::error));
  add("Kept mass: the share of attention mass on those keys",
      HeadTable(snapshot, &v1::HeadSparsity::kept_mass));

  const v1::Layout& layout = sparsity.layout();
  Rows reasons;
  for (const v1::BlockLayout& block : layout.blocks()) {
    reasons.push_back(
        {sparsity.blocks_alike() ? "every block" : absl::StrCat("block ", reasons.size()),
         block.reason()});
  }
  if (layout.ranks() > 1) {
    add(absl::StrFormat("Layout %d, on %d ranks", layout.version(), layout.ranks()),
        AlignColumns(std::move(reasons)));
  }
  return lines;
}

std::string SummarizeHeads(const v1::SparsitySnapshot& snapshot) {
  int heads = 0;
  double density = 0, kept_mass = 0, least = 1, most = 0;
  for (const v1::BlockSparsity& block : snapshot.blocks()) {
    for (const v1::HeadSparsity& head : block.heads()) {
      ++heads;
      density += head.density();
      kept_mass += head.kept_mass();
      least = std::min(least, head.density());
      most = std::max(most, head.density());
    }
  }
  return absl::StrFormat(
      "mean density %.3f over %s (from %.3f to %.3f), keeping %.0f%% of attention mass",
      density / heads, Plural(heads, "head"), least, most, 100 * kept_mass / heads);
}

}  // namespace dsv::client
