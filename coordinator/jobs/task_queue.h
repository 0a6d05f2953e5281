#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace dsv::coordinator {

// Runs slow work on threads of its own, oldest first. Destruction finishes what was added.
class TaskQueue {
 public:
  explicit TaskQueue(int threads);
  ~TaskQueue();

  void Add(std::function<void()> task);

 private:
  void Work();

  std::mutex mutex_;  // Guards the next two.
  std::deque<std::function<void()>> tasks_;
  bool closing_ = false;
  std::condition_variable changed_;
  std::vector<std::thread> threads_;
};

}  // namespace dsv::coordinator
