#include "common/system/log.h"

#include <gmock/gmock.h>

#include "common/system/printable.h"

namespace dsv {
namespace {

using testing::EndsWith;

std::string Logged(LogFormat format) {
  InitLog({.program = "test", .format = format});
  testing::internal::CaptureStderr();
  LogWarning("a \"b\"\n{}", {{"job", std::string_view("x y")}, {"rank", 3}});
  InitLog({.program = "dsv"});
  return testing::internal::GetCapturedStderr();
}

TEST(Log, WritesOneLineOfText) {
  EXPECT_THAT(Logged(LogFormat::kText),
              EndsWith("Z warning test: a \"b\"\\n{} job=\"x y\" rank=3\n"));
}

TEST(Log, WritesOneLineOfJson) {
  EXPECT_THAT(Logged(LogFormat::kJson),
              EndsWith(R"(Z","level":"warning","program":"test",)"
                       R"("message":"a \"b\"\\n{}","job":"x y","rank":"3"})"
                       "\n"));
}

TEST(Printable, EscapesWhatCouldSteerATerminal) {
  EXPECT_EQ(Printable("naïve 猫 🎥"), "naïve 猫 🎥");
  EXPECT_EQ(Printable("\x1b[2J\r\x7f\xc2\x9b"), R"(\x1b[2J\x0d\x7f\x9b)");
  EXPECT_EQ(Printable(std::string{'\xe2', '\x80', '\xae'}), "\\u202e");
  EXPECT_EQ(Printable("\xc0\x9b \xe7\x8c"), R"(\xc0\x9b \xe7\x8c)");
  EXPECT_TRUE(IsUtf8("猫\n"));
  EXPECT_FALSE(IsUtf8("\xed\xa0\x80"));
}

}  // namespace
}  // namespace dsv
