#include "worker/daemon/slots.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

namespace dsv::daemon {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

const std::vector<Gpu> kGpus = {
    {0, "GPU-a1", "H", 80}, {1, "GPU-a2", "H", 80}, {2, "GPU-b", "H", 80}};
constexpr Machine kMachine{.cores = 12, .memory_bytes = 600};

std::vector<int> Visible(const char* variable) {
  std::vector<int> indices;
  for (const Gpu& gpu : VisibleGpus(kGpus, variable)) indices.push_back(gpu.index);
  return indices;
}

TEST(SlotsTest, VisibleGpusFollowCudasRules) {
  EXPECT_THAT(Visible(nullptr), ElementsAre(0, 1, 2));
  EXPECT_THAT(Visible("2, 0"), ElementsAre(2, 0));
  EXPECT_THAT(Visible("GPU-b,GPU-a2"), ElementsAre(2, 1));
  EXPECT_THAT(Visible("1,-1,0"), ElementsAre(1));
  for (const char* none : {"", "3", "GPU-a", "MIG-a1"}) EXPECT_THAT(Visible(none), IsEmpty());
}

TEST(SlotsTest, CpuSlotsShareTheMachineOut) {
  const std::vector<LocalSlot> slots = CpuSlots({.cpu_slots = 5}, kMachine);
  ASSERT_EQ(slots.size(), 5);
  EXPECT_EQ(slots[4].threads, 2);
  EXPECT_EQ(slots[4].offer.memory_bytes(), 120);
  EXPECT_EQ(CpuSlots({.cpu_slots = 50}, kMachine)[0].threads, 1);
}

TEST(SlotsTest, ARankSeesTheChosenGpusAndIsPointedAtItsOwn) {
  const std::vector<LocalSlot> slots = *GpuSlots({.gpus = {2, 0}}, kMachine, kGpus, "x");
  ASSERT_EQ(slots.size(), 2);
  EXPECT_EQ(slots[1].device, "cuda:1");
  EXPECT_THAT(slots[1].environment, ElementsAre(Pair("CUDA_VISIBLE_DEVICES", "GPU-b,GPU-a1")));
  EXPECT_FALSE(GpuSlots({.gpus = {3}}, kMachine, kGpus, "x").ok());
  EXPECT_FALSE(GpuSlots({.gpus = {1, 1}}, kMachine, kGpus, "x").ok());
}

TEST(SlotsTest, RanksThatShareAGpuLookLikeDifferentMachines) {
  std::set<std::string> hosts;
  for (const char* daemon : {"x", "y"}) {
    const auto slots = GpuSlots({.gpus = {0}, .share_gpus = 2}, kMachine, kGpus, daemon);
    for (const LocalSlot& slot : *slots) {
      EXPECT_EQ(slot.device, "cuda:0");
      hosts.insert(slot.environment.at("NCCL_HOSTID"));
    }
  }
  EXPECT_EQ(hosts.size(), 4);
}

}  // namespace
}  // namespace dsv::daemon
