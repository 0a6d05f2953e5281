#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "common/rpc/endpoint.h"
#include "common/rpc/tokens.h"
#include "tests/support/mutation.h"

namespace dsv::rpc {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr char kTokens[] = "# The team\nviewer look-0123456789ab\n\nsubmitter work-0123456789ab\n";

TEST(TokensTest, ASubmitterMayViewButAViewerMayNotSubmit) {
  const Tokens tokens = *Tokens::Parse(kTokens);
  EXPECT_TRUE(tokens.Authorize("bearer work-0123456789ab", Role::kViewer).ok());
  EXPECT_TRUE(
      absl::IsPermissionDenied(tokens.Authorize("Bearer look-0123456789ab", Role::kSubmitter)));
  EXPECT_TRUE(
      absl::IsPermissionDenied(tokens.Authorize("Bearer work-0123456789ab", Role::kWorker)));
  for (const char* header :
       {"", "Bearer", "Bearer ", "Basic !", "look-0123456789ab", "Bearer look"}) {
    EXPECT_TRUE(absl::IsUnauthenticated(tokens.Authorize(header, Role::kViewer))) << header;
  }
}

TEST(TokensTest, ADamagedFileNeverOpensTheDoorNorShowsAToken) {
  EXPECT_FALSE(Tokens::Parse("# nobody\n").ok());
  EXPECT_FALSE(Tokens::Parse("viewer short\n").ok());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  for (int trial = 0; trial < 5000; ++trial) {
    const absl::StatusOr<Tokens> tokens = Tokens::Parse(Mutate(kTokens, random));
    ASSERT_THAT(tokens.status().ToString(), Not(HasSubstr("ab\n")));
    ASSERT_THAT(tokens.status().ToString(), Not(HasSubstr("k-")));
    ASSERT_FALSE(tokens.ok() && tokens->Authorize("", Role::kViewer).ok());
  }
}

TEST(EndpointTest, ReadsWhatItWritesAndKnowsLoopback) {
  for (const char* text : {"127.0.0.1:7470", "[::1]:0", "head.example:65535"}) {
    EXPECT_EQ(ParseEndpoint(text)->ToString(), text);
  }
  for (const char* text : {"", "7470", ":1", "a:", "a:65536", "a:-1", "::1:1", "http://a:1"}) {
    EXPECT_FALSE(ParseEndpoint(text).ok()) << text;
  }
  for (const char* host : {"127.9.9.9", "::1", "LocalHost"}) EXPECT_TRUE(IsLoopback(host)) << host;
  for (const char* host : {"0.0.0.0", "::", "127.0.0.1.example", "localhost.example"}) {
    EXPECT_FALSE(IsLoopback(host)) << host;
  }
}

}  // namespace
}  // namespace dsv::rpc
