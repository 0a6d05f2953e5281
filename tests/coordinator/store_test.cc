#include "coordinator/store/store.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "coordinator/store/store_reader.h"
#include "tests/support/scratch_folder.h"

namespace dsv::coordinator {
namespace {

using ::testing::HasSubstr;
using ::testing::SizeIs;

class StoreTest : public ::testing::Test {
 protected:
  StoreTest() { record_.mutable_job()->set_job_id("j'; DROP TABLE jobs; --"); }

  const std::string& id() const { return record_.job().job_id(); }

  ScratchFolder folder_;
  std::unique_ptr<Store> store_ = *Store::Open(folder_ / "db");
  std::unique_ptr<StoreReader> reader_ = *StoreReader::Open(folder_ / "db");
  JobRecord record_;
};

TEST_F(StoreTest, ReadersSeeOnlyWhatIsCommitted) {
  store_->SaveJob(record_);
  EXPECT_TRUE(store_->FindJob(id()));
  EXPECT_TRUE(absl::IsNotFound(reader_->GetJob(id()).status()));
  ASSERT_TRUE(store_->Commit().ok());
  EXPECT_EQ(reader_->GetJob(id())->job_id(), id());
}

TEST_F(StoreTest, AfterAnErrorNothingIsStored) {
  record_.set_request_id("once");
  store_->SaveJob(record_);
  record_.mutable_job()->set_job_id("other");
  store_->SaveJob(record_);
  EXPECT_FALSE(store_->Commit().ok());
  EXPECT_FALSE(store_->Commit().ok());
  EXPECT_THAT(reader_->ListJobs(10, "")->jobs(), SizeIs(0));
}

TEST_F(StoreTest, ThinsOldStepsEvenlyAndKeepsRareEvents) {
  constexpr int64_t kSteps = 40'960;
  for (int64_t step = 1; step <= kSteps; ++step) {
    v1::JobEvent event;
    event.mutable_step()->set_step(step);
    if (step % 1000 == 0) event.mutable_step()->set_validation_loss(1);
    store_->AddEvent(record_, event);
  }
  ASSERT_TRUE(store_->Commit().ok());

  const std::vector<v1::JobEvent> events = *reader_->Events(id(), 0, kSteps);
  EXPECT_LT(std::ssize(events), 2 * Store::kRecentEvents);
  int64_t previous = 0;
  int validated = 0;
  for (const v1::JobEvent& event : events) {
    const int64_t step = event.step().step();
    const bool recent = step > kSteps - Store::kRecentEvents + 1;
    ASSERT_LE(step - previous, recent || previous == 0 ? 1 : 17) << step;
    validated += event.step().has_validation_loss();
    previous = step;
  }
  EXPECT_EQ(previous, kSteps);
  EXPECT_EQ(validated, 40);
}

TEST_F(StoreTest, KeepsTheNewestLogLinesAndDeletesAJobWhole) {
  for (int line = 0; line < Store::kLogLines + 5; ++line) store_->AddLogLine(record_, {});
  store_->AddEvent(record_, {});
  store_->AddSnapshot(record_, {});
  store_->SaveJob(record_);
  ASSERT_TRUE(store_->Commit().ok());
  EXPECT_EQ(reader_->LogLines(id(), 0, 1)->at(0).sequence(), 6);

  store_->DeleteJob(id());
  ASSERT_TRUE(store_->Commit().ok());
  EXPECT_THAT(*reader_->LogLines(id(), 0, 1), SizeIs(0));
  EXPECT_THAT(*reader_->Events(id(), 0, 1), SizeIs(0));
  EXPECT_FALSE(store_->NewestSnapshot(id()));
}

TEST_F(StoreTest, RefusesAnotherProgramsDatabase) {
  ASSERT_TRUE((*OpenSqlite(folder_ / "other"))->RunScript("CREATE TABLE t (x)").ok());
  EXPECT_THAT(Store::Open(folder_ / "other").status().ToString(), HasSubstr("not a DSV"));
}

}  // namespace
}  // namespace dsv::coordinator
