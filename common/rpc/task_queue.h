#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace dsv::rpc {

// Runs tasks, oldest first, on up to `max_threads` threads that last only while there is work.
class TaskQueue {
 public:
  explicit TaskQueue(int max_threads) : max_threads_(max_threads) {}
  ~TaskQueue() { Finish(); }

  void Add(std::function<void()> task);
  // Waits until every task that was added has run.
  void Finish();

 private:
  struct State {
    std::mutex mutex;  // Guards the members below.
    std::deque<std::function<void()>> tasks;
    int threads = 0;
    std::condition_variable thread_ended;
  };

  static void Work(State& state);

  const int max_threads_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace dsv::rpc
