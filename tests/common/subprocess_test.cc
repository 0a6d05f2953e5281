#include "common/system/subprocess.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "common/system/files.h"

namespace dsv {
namespace {

using testing::HasSubstr;

class SubprocessTest : public testing::Test {
 protected:
  // Runs `script` with a pipe as its descriptor 3.
  void Start(const std::string& script, SpawnOptions options = {}) {
    int ends[2];
    ASSERT_EQ(pipe(ends), 0);
    pipe_.Reset(ends[0]);
    const UniqueFd writing(ends[1]);
    options.argv = {"bash", "-c", script};
    options.descriptors[3] = writing.get();
    child_ = Subprocess::Spawn(options).value();
  }

  // Returns at a line's end, or once every process that held the pipe has gone.
  std::string ReadLine() {
    std::string line;
    for (char next = 0; read(pipe_.get(), &next, 1) == 1 && next != '\n';) line += next;
    return line;
  }

  UniqueFd pipe_;
  std::unique_ptr<Subprocess> child_;
};

TEST_F(SubprocessTest, ReportsHowTheChildEnded) {
  Start("exit 7");
  EXPECT_EQ(child_->Wait().ToString(), "exited with code 7");
  Start("kill -KILL $$");
  EXPECT_EQ(child_->Wait().signal, SIGKILL);
  EXPECT_THAT(std::string(Subprocess::Spawn({.argv = {"/no/such"}}).status().message()),
              HasSubstr("cannot run /no/such: No such file"));
}

TEST_F(SubprocessTest, OverlaysTheEnvironment) {
  setenv("DSV_KEPT", "1", 1);
  setenv("DSV_REMOVED", "2", 1);
  Start("echo $DSV_KEPT ${DSV_REMOVED-gone} $DSV_ADDED >&3",
        {.environment = {{"DSV_REMOVED", std::nullopt}, {"DSV_ADDED", "3"}}});
  EXPECT_EQ(ReadLine(), "1 gone 3");
}

TEST_F(SubprocessTest, PassesOnlyTheNamedDescriptors) {
  const UniqueFd inheritable(fcntl(STDERR_FILENO, F_DUPFD, 100));
  Start("test -e /dev/fd/" + std::to_string(inheritable.get()) + "; echo $? >&3");
  EXPECT_EQ(ReadLine(), "1");
}

TEST_F(SubprocessTest, OutlivesTheThreadThatSpawnedIt) {
  std::thread([&] { Start("echo ready >&3; exec sleep 600"); }).join();
  EXPECT_EQ(ReadLine(), "ready");
  EXPECT_FALSE(child_->WaitFor(absl::Milliseconds(50)));
  EXPECT_EQ(child_->Terminate(absl::Minutes(1)).signal, SIGTERM);
}

TEST_F(SubprocessTest, KillsAChildThatIgnoresTheRequestToEnd) {
  Start("trap '' TERM; echo ready >&3; sleep 600");
  EXPECT_EQ(ReadLine(), "ready");
  EXPECT_EQ(child_->Terminate(absl::Milliseconds(20)).signal, SIGKILL);
}

TEST_F(SubprocessTest, LeavesNoGrandchild) {
  Start("(sleep 60; echo survived >&3) &");
  EXPECT_TRUE(child_->Wait().ok());
  EXPECT_EQ(ReadLine(), "");
}

}  // namespace
}  // namespace dsv
