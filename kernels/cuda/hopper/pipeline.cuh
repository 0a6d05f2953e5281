// How the forward pass's warpgroups cooperate. A block stays on its multiprocessor and takes work
// until none is left. Warpgroup 0, the producer, gathers tiles with cp.async (the tensor memory
// accelerator cannot gather); warpgroups 1 and 2, the consumers, compute.

#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/cuda/hopper/tiles.cuh"

namespace dsv::kernels::cuda::hopper {

inline constexpr int kThreads = 3 * kWarpgroup;

// Runs each warpgroup's role, and hands the producer's registers to the consumers.
template <typename Produce, typename Consume>
DSV_DEVICE void Specialise(const Produce& produce, const Consume& consume) {
  __syncthreads();
  const int warpgroup = Uniform(threadIdx.x / kWarpgroup);
  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    produce();
    WaitForCopies();
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume(warpgroup - 1);
  }
}

// A position in a ring of buffers.
template <int kSlots>
struct Cursor {
  int slot = 0;
  uint32_t phase = 0;

  DSV_DEVICE void Advance() {
    if (++slot == kSlots) slot = 0, phase ^= 1;
  }
};

// Guards a ring of buffers that the producer fills and both consumers read.
template <int kSlots>
class Ring {
 public:
  DSV_DEVICE void Init() {
    for (int slot = 0; slot < kSlots; ++slot) {
      full_[slot].init(kWarpgroup);
      empty_[slot].init(2 * kWarpgroup);
    }
  }

  DSV_DEVICE void WaitUntilEmpty(Cursor<kSlots> at) { empty_[at.slot].wait(at.phase ^ 1); }
  // The slot becomes full when every producer thread's copies so far have landed.
  DSV_DEVICE void Fill(Cursor<kSlots> at) {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full_[at.slot]));
  }
  DSV_DEVICE void WaitUntilFull(Cursor<kSlots> at) { full_[at.slot].wait(at.phase); }
  DSV_DEVICE void Release(Cursor<kSlots> at) { empty_[at.slot].arrive(); }

 private:
  Barrier full_[kSlots];
  Barrier empty_[kSlots];
};

// A work item: some queries of one group, and the list of keys that they attend to.
struct Work {
  int batch;  // Negative when no work is left.
  int head, group;
  int first_query, end_query;  // Positions in the query order. `end_query` is the group's end.
  int end, biased;  // The list's length, and the number of its leading entries that have a bias.
};

// Gives every warp of the block the same sequence of work items. Blocks draw items from a shared
// counter, so a block that starts late or draws long lists takes fewer items.
class WorkQueue {
 public:
  DSV_DEVICE void Init() {
    for (int slot = 0; slot < 2; ++slot) {
      full_[slot].init(1);
      empty_[slot].init(kThreads);
    }
  }

  // Calls `run` for each work item. `describe` returns the item that has a given index.
  template <typename Describe, typename Run>
  DSV_DEVICE void Produce(int* counter, const Describe& describe, const Run& run) {
    Cursor<2> at;
    int index = blockIdx.x;
    while (true) {
      // The whole warp takes this branch. If only one lane ran a loop here, the compiler could no
      // longer prove that the lanes agree, and would stop using uniform registers.
      if (Uniform(threadIdx.x / 32) == 0) {
        const Work work = describe(Uniform(index));
        empty_[at.slot].wait(at.phase ^ 1);
        if (Lane() == 0) {
          slots_[at.slot] = work;
          full_[at.slot].arrive();
          index = gridDim.x + atomicAdd(counter, 1);
        }
      }
      const Work work = Take(at);
      if (work.batch < 0) return;
      run(work);
    }
  }

  template <typename Run>
  DSV_DEVICE void Consume(const Run& run) {
    Cursor<2> read;
    for (Work work = Take(read); work.batch >= 0; work = Take(read)) run(work);
  }

 private:
  DSV_DEVICE Work Take(Cursor<2>& at) {
    full_[at.slot].wait(at.phase);
    const Work& shared = slots_[at.slot];
    const Work work = {Uniform(shared.batch),     Uniform(shared.head),
                       Uniform(shared.group),     Uniform(shared.first_query),
                       Uniform(shared.end_query), Uniform(shared.end),
                       Uniform(shared.biased)};
    empty_[at.slot].arrive();
    at.Advance();
    return work;
  }

  Barrier full_[2];
  Barrier empty_[2];
  Work slots_[2];
};

}  // namespace dsv::kernels::cuda::hopper
