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
  EXPECT_TRUE(absl::IsPermissionDenied(
      tokens.Authorize("Bearer look-0123456789ab", Role::kSubmitter).status()));
  EXPECT_TRUE(absl::IsPermissionDenied(
      tokens.Authorize("Bearer work-0123456789ab", Role::kWorker).status()));
  for (const char* header :
       {"", "Bearer", "Bearer ", "Basic !", "look-0123456789ab", "Bearer look"}) {
    EXPECT_TRUE(absl::IsUnauthenticated(tokens.Authorize(header, Role::kViewer).status()))
        << header;
  }
}

TEST(TokensTest, TheOnlySubmitterAdministersAndTwoAreKeptApart) {
  EXPECT_TRUE(Tokens::Parse(kTokens)->Authorize("Bearer work-0123456789ab", Role::kAdmin).ok());
  const Tokens tokens = *Tokens::Parse(std::string(kTokens) + "submitter more-0123456789ab\n");
  const User first = *tokens.Authorize("Bearer work-0123456789ab", Role::kSubmitter);
  const User second = *tokens.Authorize("Bearer more-0123456789ab", Role::kSubmitter);
  EXPECT_NE(first.name, second.name);
  EXPECT_FALSE(first.admin || second.admin);
  EXPECT_EQ(first.max_priority, 0);
}

TEST(TokensTest, ALimitHoldsForAllOfAUsersTokens) {
  const std::string first = "submitter work-0123456789ab user=a max_gpus=4 # a laptop\n";
  const Tokens tokens = *Tokens::Parse(first + "submitter more-0123456789ab user=a\n");
  EXPECT_EQ(tokens.Authorize("Bearer more-0123456789ab", Role::kSubmitter)->max_gpus, 4);
  for (const char* line :
       {"submitter more-0123456789ab user=a max_gpus=5", "submitter work-0123456789ab user=b",
        "submitter more-0123456789ab max_gpus=-1", "submitter more-0123456789ab gpus=1",
        "submitter more-0123456789ab user=", "submitter user=a-name-that-is-long"}) {
    EXPECT_FALSE(Tokens::Parse(first + line).ok()) << line;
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
