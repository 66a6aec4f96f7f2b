// Threads that share the parts of one primitive.
//
// Part i is offered to the same thread every time, so its weights stay in that core's cache. The
// caller takes back any part that has not been started, so on a busy machine it never waits for a
// thread that is not running.
#pragma once
#include "cpu/pack.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

namespace dk {

class Team {
public:
  explicit Team(int size) : size(size), workers(new Worker[size]) {
    try {
      for (int i = 1; i < size; i++)
        workers[i].thread = std::thread([this, i] { serve(i); });
    } catch (const std::system_error &) { // out of threads: the caller takes their parts
    }
  }

  ~Team() {
    for (int i = 1; i < size; i++)
      signal(workers[i], stop);
    for (int i = 1; i < size; i++)
      if (workers[i].thread.joinable())
        workers[i].thread.join();
  }

  const int size;

  // Calls f(0) to f(parts - 1), at most `size` of them, and returns when all have.
  template <class F> void run(int parts, const F &f) {
    if (parts == 1)
      return f(0);
    work = &f;
    call = [](const void *work, int part) { (*static_cast<const F *>(work))(part); };
    for (int i = 1; i < parts; i++)
      signal(workers[i], offered);
    perform(0);
    for (int i = 1; i < parts; i++)
      attempt(i);
    for (int i = 1; i < parts; i++)
      for (int spins = 0; workers[i].state.load(std::memory_order_acquire) != idle; spins++)
        relax(spins);
    if (out_of_memory.exchange(false))
      throw std::bad_alloc();
  }

private:
  enum State { idle, offered, running, stop };

  struct alignas(128) Worker {
    std::atomic<State> state{idle};
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable bell;
    std::thread thread;
  };

  std::unique_ptr<Worker[]> workers;
  std::atomic<bool> out_of_memory{false};
  const void *work = nullptr;
  void (*call)(const void *, int) = nullptr;

  static void relax(int spins) {
    if (spins % 512 == 511)
      std::this_thread::yield();
#if defined(__SSE2__)
    _mm_pause();
#endif
  }

  static void signal(Worker &worker, State state) {
    worker.state = state;
    if (worker.asleep) {
      const std::lock_guard lock(worker.mutex);
      worker.bell.notify_one();
    }
  }

  // A part's failure must wait for the other parts, which use the caller's stack.
  void perform(int part) {
    try {
      call(work, part);
    } catch (const std::bad_alloc &) {
      out_of_memory = true;
    }
  }

  void attempt(int part) {
    std::atomic<State> &state = workers[part].state;
    if (State seen = state; seen == offered && state.compare_exchange_strong(seen, running)) {
      perform(part);
      state.store(idle, std::memory_order_release);
    }
  }

  void serve(int part) {
    [[maybe_unused]] const simd::FlushDenormals flush;
    Worker &self = workers[part];
    const auto wanted = [&] {
      const State state = self.state;
      return state == offered || state == stop;
    };
    while (self.state != stop) {
      // Primitives follow each other within microseconds, sooner than a sleeping thread wakes.
      const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
      for (int spins = 0; !wanted(); spins++) {
        relax(spins);
        if (spins % 64 == 63 && std::chrono::steady_clock::now() > until) {
          std::unique_lock lock(self.mutex);
          self.asleep = true;
          self.bell.wait(lock, wanted);
          self.asleep = false;
        }
      }
      attempt(part);
    }
  }
};

} // namespace dk
