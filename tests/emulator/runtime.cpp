// Runs a CUDA grid on one x86-64 thread, with a fiber for each CUDA thread.
//
// It takes the least forgiving order that CUDA allows. Shared memory starts as NaN. An asynchronous
// copy reads when it is issued and lands only when it is awaited. A warp runs as far as it can
// before the next one starts. A kernel launched to overlap runs up to `await_previous_kernel`
// before the previous kernel does any of its work.
#include <array>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <sys/mman.h>
#include <vector>

namespace {

using u32 = uint32_t;
using u64 = uint64_t;
constexpr int threads = 256, most_polls = 2000;
constexpr size_t stack_bytes = 64 << 10;

enum class Waits { nothing, warp, block, cluster, bytes, poll, kernel, ended };

struct Tally {
  int missing;
  short expected, round;

  void count(int bytes) {
    if (missing += bytes; expected && !missing)
      expected = false, round ^= 1;
  }
};

struct Copy {
  void *to;
  std::array<char, 16> bytes;
  int group;
};

// What a warp group's product will add, once it is awaited.
struct Sum {
  float *to, value;
  int group;
};

struct Fiber {
  void *stack;
  Waits waits = Waits::nothing;
  int groups = 0, exchanges = 0, mma_groups = 0, arrivals = 0, round = 0;
  const Tally *tally;
  std::vector<Copy> copies;
  std::vector<Sum> sums;
};

using Share = std::array<u64, 6>;

struct Block {
  Share tables[threads / 32][2][32];
  std::vector<Fiber> fibers{threads};
  std::vector<char> shared;
};

// By the number of blocks. They are used again, since touching new pages took most of the time.
std::multimap<size_t, char *> spare_stacks;

char *stacks_for(size_t blocks) {
  if (auto spare = spare_stacks.extract(blocks))
    return spare.mapped();
  return static_cast<char *>(mmap(nullptr, blocks * threads * stack_bytes, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

struct Grid {
  void (*entry)(const void *);
  std::string argument;
  std::vector<Block> blocks;
  unsigned width, cluster; // the blocks in a row of the grid, and in a cluster
  char *stacks;
  ~Grid() { spare_stacks.emplace(blocks.size(), stacks); }
};

std::unique_ptr<Grid> unfinished;
Grid *grid;
Block *block;
Fiber *fiber;
void *scheduler;
std::string fault;

void fail(const char *what) {
  if (fault.empty())
    fault = what;
}

} // namespace

struct Index {
  unsigned x, y;
};
extern "C" {
Index threadIdx, blockIdx, gridDim;
void switch_stack(void **save, void *load);
}
asm(".text\n.hidden switch_stack\n.globl switch_stack\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace {

void wait_for(Waits what) {
  fiber->waits = what;
  switch_stack(&fiber->stack, scheduler);
}

void start_fiber() {
  grid->entry(grid->argument.data());
  wait_for(Waits::ended);
}

// Wakes the fibers if all of them wait for `what`.
bool release(Fiber *first, int count, Waits what) {
  for (int i = 0; i < count; i++)
    if (first[i].waits != what)
      return false;
  for (int i = 0; i < count; i++)
    first[i].waits = Waits::nothing;
  return true;
}

// Runs a block until it ends, or waits for the previous kernel or for its cluster.
void advance(Block &b) {
  const unsigned index = &b - grid->blocks.data();
  block = &b, blockIdx = {index % grid->width, index / grid->width};
  Fiber *fibers = b.fibers.data();
  do {
    for (int warp = 0; warp < threads; warp += 32)
      do {
        for (threadIdx.x = warp; int(threadIdx.x) < warp + 32; threadIdx.x++)
          if (fiber = fibers + threadIdx.x; fiber->waits == Waits::nothing)
            switch_stack(&scheduler, fiber->stack);
      } while (release(fibers + warp, 32, Waits::warp));
  } while (release(fibers, threads, Waits::block));
}

// Wakes what it can of the first block that has any, so that it runs as far ahead as it can.
Block *release_in_cluster(Block *first) {
  int arrivals = INT_MAX;
  for (Block *b = first; b < first + grid->cluster; b++)
    for (Fiber &f : b->fibers)
      arrivals = std::min(arrivals, f.arrivals);
  for (Block *b = first; b < first + grid->cluster; b++) {
    bool woken = false;
    for (Fiber &f : b->fibers)
      if (f.waits == Waits::cluster ? arrivals >= f.arrivals
                                    : f.waits == Waits::bytes && f.tally->round != f.round)
        f.waits = Waits::nothing, woken = true;
    if (woken)
      return b;
  }
  return nullptr;
}

// Runs every block until it ends or waits for the previous kernel.
void advance(Grid &g) {
  grid = &g;
  gridDim = {g.width, unsigned(g.blocks.size() / g.width)};
  // Warps that poll global memory try again once every cluster has had its turn.
  bool polling = true;
  for (int turn = 0; polling && turn < most_polls; turn++) {
    polling = false;
    for (Block *first = g.blocks.data(); first <= &g.blocks.back(); first += g.cluster) {
      for (Block *b = first; b < first + g.cluster; b++) {
        for (int warp = 0; warp < threads; warp += 32)
          release(&b->fibers[warp], 32, Waits::poll);
        if (turn == 0)
          release(b->fibers.data(), threads, Waits::kernel);
        advance(*b);
      }
      while (Block *b = g.cluster > 1 ? release_in_cluster(first) : nullptr)
        advance(*b);
      for (Block *b = first; b < first + g.cluster; b++)
        for (Fiber &f : b->fibers)
          polling |= f.waits == Waits::poll;
    }
  }
  for (Block &b : g.blocks)
    for (Fiber &f : b.fibers)
      if (f.waits != b.fibers[0].waits || f.waits < Waits::kernel)
        fail("threads never met at a barrier, or bytes never came");
}

void finish() {
  if (unfinished)
    advance(*unfinished);
  unfinished.reset();
}

// Every lane's share. Two tables alternate, as a lane may run one exchange ahead of the others.
const Share *exchange(const Share &own) {
  Share *table = block->tables[threadIdx.x / 32][fiber->exchanges++ % 2];
  table[threadIdx.x % 32] = own;
  wait_for(Waits::warp);
  return table;
}

float as_float(u32 bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

void check_shared(const void *pointer, int bytes = 16) {
  const char *p = static_cast<const char *>(pointer), *base = block->shared.data();
  if (p < base || p + bytes > base + block->shared.size() || (p - base) % bytes) {
    fputs("shared memory is out of bounds or misaligned\n", stderr);
    abort();
  }
}

} // namespace

extern "C" {

void launch(void (*entry)(const void *), int cluster, int width, int height, int shared_bytes,
            const char *argument, int argument_bytes, bool overlap) {
  if (!overlap)
    finish();
  const int blocks = width * height;
  std::unique_ptr<Grid> next(new Grid{
      entry, {argument, size_t(argument_bytes)}, {}, unsigned(width), unsigned(cluster), nullptr});
  next->blocks.resize(blocks);
  char *top = next->stacks = stacks_for(blocks);
  for (Block &b : next->blocks) {
    b.shared.assign(shared_bytes, '\xFF');
    for (Fiber &f : b.fibers) {
      void **stack = reinterpret_cast<void **>(top += stack_bytes);
      stack[-2] = reinterpret_cast<void *>(start_fiber);
      f.stack = stack - 8;
    }
  }
  advance(*next);
  finish();
  unfinished = std::move(next);
}

// Ends all work. Returns the first fault since the last call, or an empty string.
const char *synchronize() {
  static std::string last;
  finish();
  last = fault;
  fault.clear();
  return last.c_str();
}

char *emulated_shared_memory() { return block->shared.data(); }
void __syncthreads() { wait_for(Waits::block); }
void emulated_await_previous_kernel() { wait_for(Waits::kernel); }
u64 emulated_shuffle(u64 value, int distance) {
  return exchange({value})[threadIdx.x % 32 ^ distance][0];
}

void emulated_poll() { wait_for(Waits::poll); }
void emulated_arrive() { fiber->arrivals++; }
void emulated_await_cluster() { wait_for(Waits::cluster); }
void emulated_open_tally(Tally *tally) { *tally = {}; }
void emulated_expect_bytes(Tally *tally, int bytes) {
  if (tally->expected)
    fail("a tally is not open, or its round has not ended");
  tally->expected = true, tally->count(bytes);
}
void emulated_await_bytes(const Tally *tally, int round) {
  fiber->tally = tally, fiber->round = round & 1;
  if (tally->round == fiber->round)
    wait_for(Waits::bytes);
}
// The bytes land at once, on whatever the other block has not yet read. Rank -1 is its own.
void emulated_send(char *shared, const u32 *r, int bytes, char *tally, int rank) {
  check_shared(shared, bytes);
  Block &other = block[rank < 0 ? 0 : rank - int(blockIdx.x % grid->cluster)];
  if (other.fibers[0].waits == Waits::ended)
    fail("bytes were sent to a block that has ended");
  memcpy(&other.shared[shared - block->shared.data()], r, bytes);
  reinterpret_cast<Tally *>(&other.shared[tally - block->shared.data()])->count(-bytes);
}

void emulated_group_mma(float *c, int n, const u32 *a, int start, int band) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const Share *lanes = exchange({a[0], a[1], a[2], a[3]});
  for (int i = 0; i < n / 2; i++) {
    const char *line = block->shared.data() + start + i / 4 * band + (2 * t + i % 2) * 16;
    float sum = 0;
    check_shared(line + 128);
    for (int k = 0; k < 8; k++) {
      const u32 left = lanes[4 * g + k % 4][i % 4 / 2 + k / 4 * 2];
      const u32 right = reinterpret_cast<const u32 *>(line)[k / 4 * 32 + k % 4];
      sum += as_float(left & 0xFFFFE000u) * as_float(right & 0xFFFFE000u);
    }
    fiber->sums.push_back({c + i, sum, fiber->mma_groups});
  }
}
void emulated_commit_mmas() { fiber->mma_groups++; }
void emulated_await_mmas(int pending) {
  auto sum = fiber->sums.begin();
  for (; sum != fiber->sums.end() && sum->group < fiber->mma_groups - pending; ++sum)
    *sum->to += sum->value;
  fiber->sums.erase(fiber->sums.begin(), sum);
}

void emulated_check_alignment(const void *pointer, int bytes) {
  if (reinterpret_cast<u64>(pointer) % bytes)
    fail("a global load is misaligned");
}

void emulated_copy(void *shared, const void *global) {
  check_shared(shared);
  emulated_check_alignment(global, 16);
  fiber->copies.push_back({shared, {}, fiber->groups});
  memcpy(fiber->copies.back().bytes.data(), global, 16);
  memset(shared, 0xFF, 16);
}
void emulated_commit() { fiber->groups++; }
void emulated_await_copies(int pending) {
  std::vector<Copy> &copies = fiber->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < fiber->groups - pending; ++copy)
    memcpy(copy->to, copy->bytes.data(), 16);
  copies.erase(copies.begin(), copy);
}

void emulated_load_matrices(u32 *r, int count, const void *row, bool transposed) {
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  Share own{};
  check_shared(row);
  memcpy(own.data(), row, 16);
  const Share *rows = exchange(own);
  const auto at = [&](int row, int column) {
    return u32(rows[row][column / 4] >> column % 4 * 16 & 0xFFFF);
  };
  for (int i = 0; i < count; i++)
    r[i] = transposed ? at(8 * i + 2 * t, g) | at(8 * i + 2 * t + 1, g) << 16
                      : at(8 * i + g, 2 * t) | at(8 * i + g, 2 * t + 1) << 16;
}

// Operands are pairs of 16 bits with that many in the exponent or, for 0, single TF32 numbers.
void emulated_mma(float *c, const u32 *a, const u32 *b, int exponent_bits) {
  const auto half = [&](u32 bits) {
    const float fp16 = as_float((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
    return exponent_bits == 8          ? as_float(bits << 16)
           : (bits & 0x7C00) == 0x7C00 ? fp16 / 0 * 0
                                       : fp16;
  };
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const Share *lanes = exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++) {
      const u32 left = lanes[4 * g + k % 4][i / 2 + k / 4 * 2];
      const u32 right = lanes[4 * (2 * t + i % 2) + k % 4][4 + k / 4];
      if (exponent_bits)
        c[i] += half(left) * half(right) + half(left >> 16) * half(right >> 16);
      else
        c[i] += as_float(left & 0xFFFFE000u) * as_float(right & 0xFFFFE000u);
    }
}
}
