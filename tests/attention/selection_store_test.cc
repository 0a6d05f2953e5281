#include "attention/execution/selection_store.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <vector>

namespace dsv::attention {
namespace {

TEST(SelectionStore, KeepsNoMoreThanItsLimitOnTheDevice) {
  SelectionStore store(200);
  const at::Tensor selection = at::arange(16, at::kLong);
  SelectionStore::Entry first = store.Keep(selection);
  const SelectionStore::Entry second = store.Keep(selection);
  EXPECT_EQ(store.device_bytes_held(), 128);
  EXPECT_TRUE(first->is_alias_of(selection));
  EXPECT_FALSE(second->is_alias_of(selection));
  EXPECT_TRUE(SelectionStore::Restore(second, at::kCPU).equal(selection));
  first.reset();
  EXPECT_EQ(store.device_bytes_held(), 0);
}

TEST(SelectionStore, PinsNoMoreThanItsLimitAndLosesNothingBeyondIt) {
  SelectionStore store(100);
  // Each has 72 bytes, and pins 128.
  std::vector<SelectionStore::Entry> entries(10);
  for (int i = 0; i < 10; ++i) entries[i] = store.Keep(at::full({9}, i, at::kLong));
  EXPECT_EQ(store.device_bytes_held(), 72);
  EXPECT_EQ(store.pinned_bytes_held(), 3 * 128);
  for (int i = 0; i < 10; ++i) {
    EXPECT_TRUE(SelectionStore::Restore(entries[i], at::kCPU).equal(at::full({9}, i, at::kLong)));
  }
  entries.clear();
  EXPECT_EQ(store.pinned_bytes_held(), 0);
}

}  // namespace
}  // namespace dsv::attention
