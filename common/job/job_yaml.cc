// The parts of job_spec.h that read and write YAML.

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "common/job/hub_name.h"
#include "common/job/job_key.h"
#include "common/job/job_spec.h"
#include "common/job/nearest_name.h"
#include "common/job/program.h"
#include "common/system/files.h"
#include "common/system/printable.h"
#include "common/system/status_macros.h"

namespace dsv {
namespace {

namespace fs = std::filesystem;
using google::protobuf::Message;

constexpr size_t kMaxYamlBytes = 256 << 10;
constexpr int kMaxNesting = 8;
constexpr int kMaxAliases = 32;
constexpr int kMaxDocuments = 8;

// Throws as soon as a limit is passed, before any tree is built.
class LimitChecker : public YAML::EventHandler {
 public:
  using Mark = YAML::Mark;
  using Anchor = YAML::anchor_t;
  using Style = YAML::EmitterStyle::value;

  // yaml-cpp finds endless empty documents in some malformed text, such as a lone comma.
  void OnDocumentStart(const Mark& mark) override {
    if (++documents_ > kMaxDocuments) throw YAML::ParserException(mark, "expected `key: value`");
  }
  void OnDocumentEnd() override {}
  void OnNull(const Mark&, Anchor) override {}
  void OnScalar(const Mark&, const std::string&, Anchor, const std::string&) override {}
  void OnAlias(const Mark& mark, Anchor) override {
    Limit(++aliases_, kMaxAliases, "aliases", mark);
  }
  void OnSequenceStart(const Mark& mark, const std::string&, Anchor, Style) override { Open(mark); }
  void OnMapStart(const Mark& mark, const std::string&, Anchor, Style) override { Open(mark); }
  void OnSequenceEnd() override { --depth_; }
  void OnMapEnd() override { --depth_; }

 private:
  void Open(const Mark& mark) { Limit(++depth_, kMaxNesting, "levels of nesting", mark); }

  static void Limit(int count, int most, const char* what, const Mark& mark) {
    if (count <= most) return;
    throw YAML::ParserException(mark, absl::StrCat("too many ", what, "; allowed: at most ", most));
  }

  int depth_ = 0;
  int aliases_ = 0;
  int documents_ = 0;
};

absl::Status Prefixed(const std::string& prefix, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(prefix, ": ", status.message())};
}

absl::Status AtLine(const YAML::Mark& mark, const absl::Status& status) {
  return mark.is_null() ? status : Prefixed(absl::StrCat("line ", mark.line + 1), status);
}

// Adds hints to the parser's message, which seldom names the cause. The cause may be invisible.
absl::Status SyntaxError(const std::string& text, const YAML::Exception& error) {
  std::string message = "bad YAML: " + Printable(error.msg);
  const std::vector<std::string> lines = absl::StrSplit(text, '\n');
  if (error.mark.line >= 0 && error.mark.line < std::ssize(lines)) {
    absl::StrAppend(&message, ", in ", QuoteValue(lines[error.mark.line]));
  }
  if (absl::StrContains(text, "\n\t")) message += "; indent with spaces, not tabs";
  if (absl::StrContains(text, "\u00a0"))
    message += "; replace its non-breaking spaces with plain ones";
  return AtLine(error.mark, Invalid(message));
}

absl::StatusOr<YAML::Node> LoadYaml(std::string text) {
  if (!absl::StrContains(text, '\n')) std::ranges::replace(text, '\r', '\n');
  if (text.size() > kMaxYamlBytes) {
    return Invalid("the YAML has ", text.size(), " bytes; allowed: at most ", kMaxYamlBytes);
  }
  try {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    LimitChecker checker;
    while (parser.HandleNextDocument(checker)) {
    }
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsNull()) documents.push_back(document);
    }
    if (documents.size() > 1) {
      throw YAML::ParserException(documents[1].Mark(),
                                  "a second document; allowed: one job a file");
    }
    return documents.empty() ? YAML::Node() : documents.front();
  } catch (const YAML::Exception& error) {
    return SyntaxError(text, error);
  }
}

std::string Describe(const YAML::Node& node) {
  if (node.IsScalar()) return QuoteValue(node.Scalar());
  if (node.IsNull()) return "empty";
  return node.IsMap() ? "a mapping" : "a list";
}

absl::Status UnknownKey(const std::string& name, const std::vector<JobKey>& siblings) {
  std::vector<std::string> known;
  for (const JobKey& key : JobKey::TopLevel()) known.push_back(key.name());
  for (const JobKey& key : JobKey::AllLeaves()) known.push_back(key.name());
  std::vector<std::string> allowed;
  allowed.reserve(siblings.size());
  for (const JobKey& key : siblings) allowed.push_back(key.field()->name());
  const std::optional<std::string> nearest = NearestName(name, known);
  return Invalid("unknown key ", QuoteValue(name),
                 nearest ? " (did you mean " + *nearest + "?)" : "",
                 allowed.empty() ? "" : "; allowed here: ", absl::StrJoin(allowed, ", "));
}

// Writes YAML values into a spec, by their keys' dotted names.
class SpecWriter {
 public:
  SpecWriter(std::optional<fs::path> base, v1::JobSpec& spec)
      : SpecWriter(std::move(base), spec, JobKey::TopLevel(), "") {}

  absl::Status WriteMapping(const std::string& prefix, const YAML::Node& mapping) {
    for (const auto& entry : mapping) {
      const YAML::Mark mark = entry.first.Mark();
      const std::string name = prefix + entry.first.Scalar();
      if (!written_.insert(name).second) {
        return AtLine(mark, Invalid(QuoteValue(name) + " is given twice"));
      }
      DSV_RETURN_IF_ERROR(Write(name, entry.second, mark));
    }
    return absl::OkStatus();
  }

  absl::Status Write(const std::string& name, const YAML::Node& value, const YAML::Mark& mark) {
    std::vector<JobKey> keys = keys_;
    Message* holder = &root_;
    const std::vector<std::string> parts = absl::StrSplit(name, '.');
    for (const std::string& part : parts) {
      const auto found =
          std::ranges::find(keys, part, [](const JobKey& key) { return key.field()->name(); });
      if (found == keys.end()) break;
      const JobKey& key = *found;
      if (key.is_section() && key.is_list()) {
        if (&part == &parts.back()) return WriteSections(key, value, mark, *holder);
        return AtLine(mark, key.Refuse("given as " + QuoteValue(name)));
      }
      if (&part == &parts.back()) {
        if ((key.is_section() || key.rule().pairs()) && value.IsMap()) {
          return WriteMapping(name + ".", value);
        }
        return AtLine(mark, WriteValue(key, value, *holder));
      }
      if (key.rule().pairs() && &part + 1 == &parts.back()) {
        if (value.IsMap() || value.IsSequence()) return AtLine(mark, key.Refuse("nested"));
        return key.Assign(parts.back() + "=" + value.Scalar(), *holder);
      }
      if (!key.is_section()) break;
      holder = holder->GetReflection()->MutableMessage(holder, key.field());
      keys = key.Children();
    }
    return AtLine(mark, UnknownKey(root_name_ + name, keys));
  }

 private:
  SpecWriter(std::optional<fs::path> base, Message& root, std::vector<JobKey> keys,
             std::string root_name)
      : base_(std::move(base)),
        root_(root),
        keys_(std::move(keys)),
        root_name_(std::move(root_name)) {}

  // A list item that is not a mapping is shorthand for setting the section's first key.
  absl::Status WriteSections(const JobKey& key, const YAML::Node& list, const YAML::Mark& mark,
                             Message& holder) {
    holder.GetReflection()->ClearField(&holder, key.field());
    if (list.IsNull()) return absl::OkStatus();
    if (!list.IsSequence()) return AtLine(mark, key.Refuse(Describe(list)));
    for (const YAML::Node& item : list) {
      SpecWriter writer(base_, *holder.GetReflection()->AddMessage(&holder, key.field()),
                        key.Children(), key.name() + ".");
      DSV_RETURN_IF_ERROR(item.IsMap()
                              ? writer.WriteMapping("", item)
                              : writer.Write(writer.keys_[0].field()->name(), item, item.Mark()));
    }
    return AtLine(mark, key.Check(holder));
  }

  absl::Status WriteValue(const JobKey& key, const YAML::Node& value, Message& holder) {
    holder.GetReflection()->ClearField(&holder, key.field());
    if (value.IsNull()) return absl::OkStatus();
    if (key.is_list() && value.IsSequence()) {
      for (const YAML::Node& item : value) DSV_RETURN_IF_ERROR(WriteScalar(key, item, holder));
    } else {
      DSV_RETURN_IF_ERROR(WriteScalar(key, value, holder));
    }
    return key.Check(holder);
  }

  absl::Status WriteScalar(const JobKey& key, const YAML::Node& value, Message& holder) {
    if (!value.IsScalar()) return key.Refuse(Describe(value));
    const std::string& text = value.Scalar();
    if (!base_ || !key.rule().path() || text.empty() || text.find('\0') != text.npos ||
        (key.rule().hub_name() && IsHubName(text, *base_))) {
      return key.Assign(text, holder);
    }
    return key.Assign(ResolvePath(text, *base_).string(), holder);
  }

  std::optional<fs::path> base_;
  Message& root_;
  std::vector<JobKey> keys_;  // The keys of the section being written.
  std::string root_name_;
  std::set<std::string> written_;
};

void Emit(const std::vector<JobKey>& keys, const Message& holder, YAML::Emitter& out) {
  out << YAML::BeginMap;
  for (const JobKey& key : keys) {
    if (key.is_section()) {
      const std::vector<const Message*> sections = key.Sections(holder);
      if (key.is_list() ? sections.empty() : sections[0]->ByteSizeLong() == 0) continue;
      out << key.field()->name();
      if (key.is_list()) out << YAML::BeginSeq;
      for (const Message* section : sections) Emit(key.Children(), *section, out);
      if (key.is_list()) out << YAML::EndSeq;
    } else if (const std::vector<std::string> values = key.Values(holder); !values.empty()) {
      out << key.field()->name();
      if (key.is_list()) out << YAML::Flow << YAML::BeginSeq;
      for (const std::string& value : values) {
        if (key.is_text()) out << YAML::DoubleQuoted;
        out << value;
      }
      if (key.is_list()) out << YAML::EndSeq;
    }
  }
  out << YAML::EndMap;
}

}  // namespace

absl::StatusOr<v1::JobSpec> LoadJobFile(const fs::path& file) {
  const absl::StatusOr<std::string> text = ReadFile(file, kMaxYamlBytes);
  if (!text.ok()) return Invalid(text.status().message());
  // A pipe such as /dev/stdin has no folder, so its paths are relative to the working directory.
  std::error_code ignored;
  const bool in_folder = fs::is_regular_file(file, ignored) && file != "/dev/stdin";
  absl::StatusOr<v1::JobSpec> spec =
      ParseJobYaml(*text, in_folder ? file.parent_path() : fs::path());
  if (!spec.ok()) return Prefixed(file.string(), spec.status());
  return spec;
}

absl::StatusOr<v1::JobSpec> ParseJobYaml(std::string_view yaml,
                                         const std::optional<fs::path>& base) {
  DSV_ASSIGN_OR_RETURN(const YAML::Node root, LoadYaml(std::string(yaml)));
  if (!root.IsMap()) {
    return Invalid("the job is ", Describe(root),
                   "; allowed: lines of `key: value`, such as `data: ./clips`");
  }
  v1::JobSpec spec;
  DSV_RETURN_IF_ERROR(SpecWriter(base, spec).WriteMapping("", root));
  if (base && IsProgram(spec) && spec.program().folder().empty()) {
    spec.mutable_program()->set_folder(ResolvePath(".", *base));
  }
  return spec;
}

absl::Status SetJobKey(std::string_view assignment, const fs::path& base, v1::JobSpec& spec) {
  const size_t equals = assignment.find('=');
  if (equals == assignment.npos) {
    return Invalid(QuoteValue(std::string(assignment)), " sets nothing; allowed: KEY=VALUE");
  }
  const std::string name(assignment.substr(0, equals));
  const std::string text(assignment.substr(equals + 1));
  // `steps` and `epochs` both set the run's length, so setting one clears the other.
  if (name == "steps" && !text.empty()) spec.clear_epochs();
  if (name == "epochs" && !text.empty()) spec.clear_steps();
  SpecWriter writer(base, spec);
  const YAML::Mark nowhere = YAML::Mark::null_mark();
  if (text.find_first_of("[{\"'") != 0) {
    return writer.Write(name, text.empty() ? YAML::Node() : YAML::Node(text), nowhere);
  }
  const absl::StatusOr<YAML::Node> value = LoadYaml(text);
  if (!value.ok()) return Prefixed(QuoteValue(std::string(assignment)), value.status());
  return writer.Write(name, *value, nowhere);
}

std::string JobSpecToYaml(const v1::JobSpec& spec) {
  YAML::Emitter out;
  Emit(JobKey::TopLevel(), spec, out);
  return absl::StrCat(out.c_str(), "\n");
}

}  // namespace dsv
