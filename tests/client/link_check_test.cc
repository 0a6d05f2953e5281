#include "client/commands/doctor/link_check.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace dsv::client {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;

void AddRank(const std::string& network, bool gpu_direct, v1::LinkTest& test) {
  for (int peer = 0; peer < test.networks_size(); ++peer) test.add_bytes_per_second(25e9);
  v1::RankNetwork& added = *test.add_networks();
  added.set_name(network);
  added.set_gpu_direct(gpu_direct);
}

TEST(JudgeLinks, NamesTheWorkerOnSocketsAndItsSlowLink) {
  v1::LinkTest test;
  AddRank("IB", true, test);
  AddRank("IB", true, test);
  AddRank("Socket", false, test);
  test.set_bytes_per_second(1, 1e9);
  const LinkCheck check = JudgeLinks(test, {"a", "b", "c"});
  EXPECT_THAT(check.findings,
              Contains(FieldsAre("network", kOk, "on a, b, NCCL uses RDMA (IB), with GPUDirect")));
  EXPECT_THAT(
      check.findings,
      Contains(FieldsAre("network", kNote, HasSubstr("on c, NCCL has fallen back to sockets"))));
  EXPECT_THAT(check.findings,
              Contains(FieldsAre("a - c", kNote, "8 Gb/s, under half of the median")));
  EXPECT_THAT(check.findings, Contains(FieldsAre("b - c", kOk, "200 Gb/s")));
}

TEST(JudgeLinks, SumsUpALargeCluster) {
  v1::LinkTest test;
  std::vector<std::string> workers;
  for (int rank = 0; rank < 100; ++rank) {
    AddRank("IB", false, test);
    workers.push_back(std::to_string(rank));
  }
  const LinkCheck check = JudgeLinks(test, workers);
  EXPECT_EQ(check.links.size(), 4950U);
  EXPECT_THAT(check.findings,
              ElementsAre(FieldsAre("network", kNote, HasSubstr("without GPUDirect")),
                          FieldsAre("links", kOk, HasSubstr("of 100 workers"))));
}

TEST(JudgeLinks, FailsWithoutAWholeReport) {
  EXPECT_THAT(JudgeLinks({}, {"a", "b"}).findings,
              ElementsAre(FieldsAre("links", kFailed, HasSubstr("reported no test"))));
}

}  // namespace
}  // namespace dsv::client
