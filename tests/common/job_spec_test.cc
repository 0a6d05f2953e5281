#include "common/job/job_spec.h"

#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "common/job/job_key.h"
#include "common/system/files.h"
#include "tests/support/scratch_folder.h"

namespace dsv {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

v1::JobSpec Parse(const std::string& yaml) {
  const absl::StatusOr<v1::JobSpec> spec = ParseJobYaml(yaml, "/jobs");
  EXPECT_TRUE(spec.ok()) << spec.status();
  return spec.value_or(v1::JobSpec());
}

std::string Refusal(const absl::Status& status) {
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
  return std::string(status.message());
}

std::string Refusal(const std::string& yaml) {
  const absl::StatusOr<v1::JobSpec> spec = ParseJobYaml(yaml, "/jobs");
  return Refusal(spec.ok() ? CompleteJobSpec(*spec).status() : spec.status());
}

TEST(JobSpec, NeedsOnlyItsData) {
  const v1::JobSpec spec = CompleteJobSpec(Parse("data: clips/")).value();
  EXPECT_EQ(spec.data(), "/jobs/clips");
  EXPECT_EQ(spec.steps(), 1000);
  EXPECT_EQ(spec.attention(), v1::ATTENTION_DSV);
  EXPECT_FALSE(spec.model().has_preset());
  EXPECT_THAT(Refusal("steps: 5"), HasSubstr("data is missing"));
}

TEST(JobSpec, DatasetsAreAListOfFoldersOrSections) {
  const v1::JobSpec spec =
      CompleteJobSpec(Parse("datasets: [a, {data: b, repeats: 3, trigger: ohwx}]")).value();
  ASSERT_EQ(spec.datasets_size(), 2);
  EXPECT_EQ(spec.datasets(0).data(), "/jobs/a");
  EXPECT_EQ(spec.datasets(1).repeats(), 3);
  EXPECT_EQ(CompleteJobSpec(Parse(JobSpecToYaml(spec)))->DebugString(), spec.DebugString());

  EXPECT_THAT(Refusal("{data: a, datasets: [b]}"), HasSubstr("both given"));
  EXPECT_THAT(Refusal("datasets: [{repeats: 2}]"), HasSubstr("datasets.data is missing"));
  EXPECT_THAT(Refusal("datasets: [{data: a, repeat: 2}]"), HasSubstr("mean datasets.repeats"));
  EXPECT_THAT(Refusal("datasets: [{data: a, weight: 0}]"), HasSubstr("datasets.weight is '0'"));
  EXPECT_THAT(Refusal("datasets: {data: a}"), HasSubstr("a mapping; allowed: a list"));
  EXPECT_THAT(Refusal("datasets: [{data: a, weight: 2}, {data: b, repeats: 2}]"),
              HasSubstr("both repeats and weights"));
}

TEST(JobSpec, EpochsStandInForSteps) {
  v1::JobSpec spec = CompleteJobSpec(Parse("{data: d, epochs: 2.5}")).value();
  EXPECT_FALSE(spec.has_steps());
  ASSERT_TRUE(SetJobKey("steps=7", "/", spec).ok());
  EXPECT_FALSE(spec.has_epochs());
  EXPECT_THAT(Refusal("{data: d, epochs: 2, steps: 9}"), HasSubstr("both given"));
}

TEST(JobSpec, DefaultsLeaveZeroAndFalseAlone) {
  const v1::JobSpec spec =
      CompleteJobSpec(Parse("{data: d, sparsity: {tail: no}, optimizer: {beta1: 0}}")).value();
  EXPECT_FALSE(spec.sparsity().tail());
  EXPECT_EQ(spec.optimizer().beta1(), 0);
}

TEST(JobSpec, EveryDeclaredDefaultIsAllowedAndEveryKeyHasAKnownType) {
  using Field = google::protobuf::FieldDescriptor;
  for (const JobKey& key : JobKey::AllLeaves()) {
    EXPECT_THAT(key.field()->cpp_type(),
                testing::AnyOf(Field::CPPTYPE_INT32, Field::CPPTYPE_INT64, Field::CPPTYPE_DOUBLE,
                               Field::CPPTYPE_BOOL, Field::CPPTYPE_ENUM, Field::CPPTYPE_STRING))
        << key.name();
    if (!key.rule().has_default_value()) continue;
    v1::JobSpec spec;
    EXPECT_EQ(SetJobKey(key.name() + "=" + key.rule().default_value(), "/", spec),
              absl::OkStatus());
  }
}

TEST(JobSpec, ReadsTheWaysThatPeopleWriteValues) {
  const v1::JobSpec spec = Parse(
      "\xef\xbb\xbf---\r\nsteps: 1e4\r\nseed: 010\r\nname: 007\r\nattention: Dense\r\n"
      "checkpoint.every_steps: 2_000\r\nsparsity:\r\n  selector: full-rank\r\nlora:\r\n"
      "samples: {prompts: a cat}\r\nmodel: {preset: Wan-1.3B}\r\n");
  EXPECT_EQ(spec.steps(), 10000);
  EXPECT_EQ(spec.seed(), 10);
  EXPECT_EQ(spec.name(), "007");
  EXPECT_EQ(spec.attention(), v1::ATTENTION_DENSE);
  EXPECT_EQ(spec.checkpoint().every_steps(), 2000);
  EXPECT_EQ(spec.sparsity().selector(), v1::SELECTOR_FULL_RANK);
  EXPECT_EQ(spec.model().preset(), "wan-1.3b");
  EXPECT_THAT(spec.samples().prompts(), ElementsAre("a cat"));
  EXPECT_EQ(Parse("# old Mac\rsteps: 2\rseed: 3").seed(), 3);
  EXPECT_EQ(Parse("seed: 9223372036854775807").seed(), INT64_MAX);
}

TEST(JobSpec, ARefusalNamesTheKeyTheValueAndWhatIsAllowed) {
  const std::pair<std::string, std::string> cases[] = {
      {"steps: 0", "line 2: steps is '0'; allowed: a whole number from 1 to 1000000000"},
      {"steps: 2.5", "steps is '2.5'"},
      {"steps: 1.000", "steps is '1.000'"},
      {"steps: [1]", "steps is a list"},
      {"seed: 9223372036854775808", "seed is '9223372036854775808'"},
      {"model: {blocks: 4294967297}", "model.blocks is '4294967297'"},
      {"attention: sparse", "attention is 'sparse'; allowed: dsv, dense"},
      {"attention: unspecified", "attention is 'unspecified'"},
      {"sparsity: {density: 0}",
       "sparsity.density is '0'; allowed: a number, above 0 and at most 1"},
      {"sparsity: {density: nan}", "sparsity.density is 'nan'"},
      {"sparsity: {group_size: 48}", "allowed: 32, 64, 128, 256"},
      {"sparsity: {tail: maybe}", "allowed: true, false"},
      {"model: tiny", "model is 'tiny'; allowed: a section with the keys preset"},
      {"model: {patch_size: [1, 0, 2]}", "model.patch_size is '0'"},
      {"model: {patch_size: [2, 2]}", "model.patch_size is [2, 2]; allowed: three numbers"},
      {"parallel: {ranks: 3, data_parallel: 2}", "a divisor of parallel.ranks, which is 3"},
      {"parallel: {ranks: 6, tensor_parallel: 4}", "over parallel.data_parallel, which is 6"},
      {"parallel: {ranks: 6, weight_shards: 4}", "parallel.weight_shards is 4"},
      {"parallel: {ranks: 6, weight_shards: 3, tensor_parallel: 2}", "weight_shards is 3"},
      {"parallel: {ranks: 8, weight_shards: 4}\nscheduling: {min_ranks: 6}", "a multiple of 4"},
      {"parallel: {ranks: 2, data_parallel: 2}", "training.batch_size is 1"},
      {"training: {micro_batch_size: 2}", "at most training.batch_size"},
      {"lora: {rank: 4}", "unless model.pretrained is set"},
      {"scheduling: {min_ranks: 2}", "scheduling.min_ranks is 2"},
      {"name: \xff", "name is '\\xff'"},
      {"data: e", "'data' is given twice"},
      {"lora.rank: 1\nlora: {rank: 2}", "'lora.rank' is given twice"},
      {"---\ndata: e", "one job a file"},
      {"steps: [", "bad YAML"},
      {"```", "in '```'"},
      {"lora:\n\trank: 1", "indent with spaces"},
      {"steps:\u00a05\nseed: 1", "non-breaking spaces"},
  };
  for (const auto& [yaml, message] : cases)
    EXPECT_THAT(Refusal("data: d\n" + yaml), HasSubstr(message));
}

TEST(JobSpec, SuggestsTheNearestKey) {
  EXPECT_THAT(Refusal("stpes: 5"), AllOf(HasSubstr("'stpes'"), HasSubstr("did you mean steps?")));
  EXPECT_THAT(Refusal("learning_rate: 1"), HasSubstr("did you mean optimizer.learning_rate?"));
  EXPECT_THAT(Refusal("samples: {every_step: 1}"), HasSubstr("did you mean samples.every_steps?"));
  EXPECT_THAT(Refusal("lora: {zebra: 1}"),
              AllOf(Not(HasSubstr("did you mean")), HasSubstr("allowed here: rank, alpha")));
}

TEST(JobSpec, CapsSizeNestingAndAliases) {
  EXPECT_THAT(Refusal(std::string(300'000, '#')), HasSubstr("at most 262144"));
  EXPECT_THAT(Refusal("data: " + std::string(20, '[') + std::string(20, ']')),
              HasSubstr("nesting"));
  EXPECT_THAT(Refusal("data: " + std::string(100'000, '[')), HasSubstr("bad YAML"));
  std::string aliases = "name: &a x\nsamples:\n  prompts:\n";
  for (int i = 0; i < 40; ++i) aliases += "  - *a\n";
  EXPECT_THAT(Refusal(aliases), HasSubstr("too many aliases"));
  EXPECT_THAT(Refusal("&a {model: *a}"), HasSubstr("unknown key"));
  EXPECT_THAT(Refusal(","), HasSubstr("bad YAML"));
  EXPECT_EQ(Parse("steps: &n 7\nseed: *n").seed(), 7);
}

TEST(JobSpec, ChecksWhatOnlyAnRpcCanSend) {
  const auto refusal = [](const auto& spoil) {
    v1::JobSpec spec = Parse("data: d");
    spoil(spec);
    return Refusal(CompleteJobSpec(spec).status());
  };
  EXPECT_THAT(refusal([](auto& spec) { spec.set_data("clips"); }), HasSubstr("an absolute path"));
  EXPECT_THAT(refusal([](auto& spec) { spec.set_data(std::string("/a\0b", 4)); }),
              HasSubstr("\\x00"));
  EXPECT_THAT(refusal([](auto& spec) { spec.set_attention(v1::Attention(9)); }),
              HasSubstr("attention is '9'"));
  EXPECT_THAT(refusal([](auto& spec) { spec.mutable_lora()->set_alpha(INFINITY); }),
              HasSubstr("lora.alpha is 'inf'"));
  EXPECT_THAT(refusal([](auto& spec) {
                spec.GetReflection()->MutableUnknownFields(&spec)->AddVarint(999, 1);
              }),
              HasSubstr("field 999"));
}

TEST(JobSpec, SetReplacesAndRemovesKeys) {
  v1::JobSpec spec = Parse("{steps: 5, model: {patch_size: [4, 4, 4], heads: 3}}");
  for (const char* assignment : {"model.patch_size=[1, 2, 2]", "steps=", "name=a: b=c #1",
                                 "data=../clips", "model={blocks: 2}"}) {
    EXPECT_EQ(SetJobKey(assignment, "/no/such", spec), absl::OkStatus());
  }
  EXPECT_THAT(spec.model().patch_size(), ElementsAre(1, 2, 2));
  EXPECT_FALSE(spec.has_steps());
  EXPECT_EQ(spec.name(), "a: b=c #1");
  EXPECT_EQ(spec.data(), "/no/clips");
  EXPECT_EQ(spec.model().heads(), 3);
  EXPECT_EQ(spec.model().blocks(), 2);
  EXPECT_THAT(Refusal(SetJobKey("steps", "/", spec)), HasSubstr("KEY=VALUE"));
  EXPECT_THAT(Refusal(SetJobKey("steps.x=1", "/", spec)), HasSubstr("unknown key 'steps.x'"));
}

TEST(JobSpec, PathsStartFromTheFile) {
  const ScratchFolder folder;
  ASSERT_TRUE(WriteFileAtomically(folder / "job.yaml", "data: ./clips\n").ok());
  EXPECT_EQ(LoadJobFile(folder / "job.yaml")->data(), folder / "clips");
  EXPECT_THAT(Refusal(LoadJobFile(folder / "none.yaml").status()), HasSubstr("none.yaml"));
}

TEST(JobSpec, WrittenYamlReadsBack) {
  v1::JobSpec spec =
      CompleteJobSpec(Parse("data: d\noptimizer.learning_rate: 0.30000000000000004")).value();
  spec.set_name("null");
  for (const char* prompt : {"a: \"b\", [c]\n\x1b", "", "猫"})
    spec.mutable_samples()->add_prompts(prompt);
  v1::JobSpec read = Parse(JobSpecToYaml(spec));
  FillJobDefaults(read);
  EXPECT_EQ(read.DebugString(), spec.DebugString());
}

TEST(JobSpec, DamagedTextIsReadOrRefused) {
  const std::string intact = JobSpecToYaml(CompleteJobSpec(Parse("data: d")).value());
  const std::string alphabet = std::string("[]{}:,&*!|>'\"%@`#-?\n\t\\\xff ") + '\0';
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  int refused = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string text = intact;
    for (int edit = 0; edit <= round % 4; ++edit) {
      text[random() % text.size()] = alphabet[random() % alphabet.size()];
    }
    const absl::Status status = ParseJobYaml(text, "/").status();
    if (!status.ok()) refused += !Refusal(status).empty();
  }
  EXPECT_GT(refused, 500);
}

TEST(JobSpec, TheManualListsEveryKeyWithItsDefault) {
  const auto root = std::filesystem::path(DSV_SOURCE_DIR);
  const std::string manual = ReadFile(root / "docs" / "job-file.md").value();
  size_t rows = 0;
  for (size_t at = 0; (at = manual.find("\n| `", at + 1)) != manual.npos;) ++rows;
  EXPECT_EQ(rows, JobKey::AllLeaves().size());
  for (const JobKey& key : JobKey::AllLeaves()) {
    std::string row = absl::StrCat("\n| `", key.name(), "` | ");
    if (key.rule().has_default_value())
      absl::StrAppend(&row, "`", key.rule().default_value(), "` ");
    EXPECT_NE(manual.find(row), manual.npos) << "docs/job-file.md lacks:" << row;
  }
}

TEST(JobSpec, TheExamplesAreValid) {
  int examples = 0;
  for (const auto& file : std::filesystem::directory_iterator(DSV_SOURCE_DIR "/examples")) {
    if (file.path().extension() != ".yaml") continue;
    ++examples;
    const absl::StatusOr<v1::JobSpec> spec = LoadJobFile(file.path());
    EXPECT_EQ(spec.ok() ? CompleteJobSpec(*spec).status() : spec.status(), absl::OkStatus());
  }
  EXPECT_GE(examples, 2);
}

}  // namespace
}  // namespace dsv
