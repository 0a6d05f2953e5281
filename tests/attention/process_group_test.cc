#include "attention/exchange/process_group.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include "tests/attention/ranks.h"

namespace dsv::attention {
namespace {

void CheckCollectives(const ProcessGroup& group, at::Device device) {
  const int64_t rank = group.rank();
  const int64_t size = group.size();
  const auto floats = at::device(device).dtype(at::kFloat);

  const at::Tensor sum = at::full({2}, rank + 1, floats);
  const at::Tensor most = sum.clone();
  const at::Tensor last = sum.clone();
  group.AllReduce(sum).Wait();
  group.AllReduce(most, Reduction::kMax).Wait();
  group.Broadcast(last, group.size() - 1).Wait();
  EXPECT_EQ(sum[1].item<int64_t>(), size * (size + 1) / 2);
  EXPECT_EQ(most[1].item<int64_t>(), size);
  EXPECT_EQ(last[1].item<int64_t>(), size);

  const at::Tensor whole = at::empty({size, 2}, floats);
  const at::Tensor part = at::arange(2 * rank, 2 * rank + 2, floats);
  group.AllGather(whole, part).Wait();
  EXPECT_TRUE(whole.flatten().equal(at::arange(2 * size, floats)));
  const at::Tensor reduced = at::empty({2}, floats);
  group.ReduceScatter(reduced, whole).Wait();
  EXPECT_TRUE(reduced.equal(part * size));

  // Rank r sends r rows to everyone, so rank 0 sends nothing.
  std::vector<int64_t> receive_counts(size);
  std::iota(receive_counts.begin(), receive_counts.end(), 0);
  const at::Tensor received = at::empty({size * (size - 1) / 2, 3}, floats);
  group
      .AllToAll(received, at::full({rank * size, 3}, rank, floats), receive_counts,
                std::vector<int64_t>(size, rank))
      .Wait();
  EXPECT_TRUE(received.select(1, 2).cpu().to(at::kLong).equal(
      at::repeat_interleave(at::tensor(receive_counts))));

  EXPECT_EQ(group.BroadcastBytes(std::string(rank + 1, 'a'), 0), "a");
  EXPECT_EQ(group.BroadcastBytes(std::string(rank, 'a'), 0), "");
}

void CheckSplits(int ranks, at::Device kind) {
  OnRanks(ranks, kind, [&](trainer::Rendezvous& rendezvous) {
    const at::Device device = OwnDevice(kind);
    const ProcessGroup& job = rendezvous.all();
    CheckCollectives(job, device);
    const ProcessGroup pairs = rendezvous.Split(job.rank() / 2);
    const ProcessGroup across = rendezvous.Split(job.rank() % 2);
    EXPECT_EQ(pairs.rank(), job.rank() % 2);
    EXPECT_EQ(pairs.size(), (job.rank() | 1) < ranks ? 2 : 1);
    EXPECT_EQ(across.rank(), job.rank() / 2);
    CheckCollectives(pairs, device);
    CheckCollectives(across, device);
    job.Barrier();
  });
}

TEST(ProcessGroup, WorksAlone) { CheckSplits(1, at::kCPU); }
TEST(ProcessGroup, SplitsUnevenly) { CheckSplits(5, at::kCPU); }
TEST(ProcessGroupOnGpu, Splits) { CheckSplits(4, at::Device(at::kCUDA, 0)); }

TEST(ProcessGroup, ReportsALostPeerAsSuch) {
  OnRanks(2, at::kCPU, [](const ProcessGroup& job) {
    if (job.rank() == 1) _exit(0);
    EXPECT_THROW(job.Barrier(), c10::DistError);
  });
}

}  // namespace
}  // namespace dsv::attention
