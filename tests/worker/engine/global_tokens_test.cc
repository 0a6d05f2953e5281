#include <gtest/gtest.h>

#include <set>

#include "models/model.h"

namespace dsv::model {
namespace {

// cuDNN plans every new shape of attention, so captions of many lengths must make few shapes.
TEST(PaddedGlobalTokens, AThousandCaptionLengthsMakeEightShapes) {
  std::set<int64_t> shapes;
  for (int64_t length = 1; length <= 1000; ++length) {
    const int64_t padded = PaddedGlobalTokens({1, length});
    EXPECT_GE(padded, length);
    shapes.insert(padded);
  }
  EXPECT_EQ(shapes.size(), 8);
  EXPECT_EQ(PaddedGlobalTokens({}), 0);
}

}  // namespace
}  // namespace dsv::model
