// Threads that share the parts of one primitive.
//
// Part i is offered to the same thread every time, so its weights stay in that core's cache. The
// caller takes back any part that has not been started, so on a busy machine it never waits for a
// thread that is not running.
#pragma once
#include "cpu/pack.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

namespace dk {

using namespace std::chrono_literals;

class Team {
  using Clock = std::chrono::steady_clock;

public:
  explicit Team(int size) : size(size), allowed(size), workers(new Worker[size]) {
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

  // Into how many parts work should be cut now.
  int width() const { return allowed; }

  // Calls f(0) to f(parts - 1), at most `width` of them, and returns when all have.
  template <class F> void run(int parts, const F &f) {
    if (parts == 1) {
      f(0);
      if (allowed < size)
        review(Clock::now());
      return;
    }
    work = &f;
    call = [](const void *work, int part) { (*static_cast<const F *>(work))(part); };
    const auto start = Clock::now();
    for (int i = 1; i < parts; i++)
      signal(workers[i], offered);
    perform(0);
    const auto own_end = Clock::now();
    for (int i = 1; i < parts; i++)
      attempt(i);
    for (int i = 1; i < parts; i++)
      for (int spins = 1; workers[i].state.load(std::memory_order_acquire) != idle; spins++) {
        pause();
        // Yielding on a busy machine costs a whole time slice, so it is the last resort.
        if (spins % 1024 == 0 && Clock::now() - own_end > 2ms)
          std::this_thread::yield();
      }
    const auto end = Clock::now();
    if (end - own_end > 2 * (own_end - start) + 200us)
      lost += end - own_end;
    review(end);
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

  const int size;
  int allowed;
  Clock::time_point reviewed = Clock::now(), changed = reviewed;
  Clock::duration lost{};
  std::unique_ptr<Worker[]> workers;
  std::atomic<bool> out_of_memory{false};
  const void *work = nullptr;
  void (*call)(const void *, int) = nullptr;

  static void pause() {
#if defined(__SSE2__)
    _mm_pause();
#endif
  }

  // A thread that loses its core in mid-part holds up all the rest. If that has taken a third of
  // the time lately, the team halves; it tries doubling again after a quiet spell.
  void review(Clock::time_point now) {
    if (now - reviewed < 20ms)
      return;
    if (3 * lost > now - reviewed)
      allowed = std::max(1, allowed / 2), changed = now;
    else if (now - changed > 150ms)
      allowed = std::min(size, 2 * allowed), changed = now;
    reviewed = now, lost = {};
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
      const auto until = Clock::now() + 1ms;
      for (int spins = 0; !wanted(); spins++) {
        spins % 512 == 511 ? std::this_thread::yield() : pause();
        if (spins % 64 == 63 && Clock::now() > until) {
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
