#include "common/system/version.h"

#include <gmock/gmock.h>

#include <string>

namespace dsv {
namespace {

TEST(Version, HasThreeNumbers) {
  EXPECT_THAT(std::string(Version()), testing::MatchesRegex(R"([0-9]+\.[0-9]+\.[0-9]+)"));
}

}  // namespace
}  // namespace dsv
