// Every line of inline PTX. The tests swap this file for one that emulates it on the CPU.
#pragma once
#include "math/scalar.h"

namespace dk {

DK_INLINE char *shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

DK_INLINE u32 shared_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Waits until the previous kernel has ended, then lets the next one start. So at most two kernels
// overlap, and before this call a kernel may read whatever the previous one does not write.
DK_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Loads past the L1 cache, which may hold lines older than the kernel that last wrote them.
DK_INLINE void load_fresh(u32 (&r)[2], const void *global) {
  asm volatile("ld.global.cg.v2.u32 {%0,%1}, [%2];" : "=r"(r[0]), "=r"(r[1]) : "l"(global));
}
DK_INLINE void load_fresh(u32 (&r)[4], const void *global) {
  asm volatile("ld.global.cg.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "l"(global));
}

// How running blocks talk through global memory. Each word is atomic, and nothing is ordered.
DK_INLINE void store_for_all(u32 *global, const u32 (&r)[4]) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(global), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}
DK_INLINE void load_from_any(u32 (&r)[4], const u32 *global) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "l"(global)
               : "memory");
}
// Comes between two polls. Only the emulator has to be told.
DK_INLINE void let_others_run() {}

DK_INLINE float look_up(u64 texture, float place) {
  float r[4];
  asm("tex.1d.v4.f32.f32 {%0,%1,%2,%3}, [%4, {%5}];"
      : "=f"(r[0]), "=f"(r[1]), "=f"(r[2]), "=f"(r[3])
      : "l"(texture), "f"(place));
  return r[0];
}

// What follows needs sm_80. Templates that name it are instantiated only there.

DK_INLINE void copy_async_16(void *shared, const void *global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}
// The same, for a row that is read piece by piece. The L2 cache fetches the next pieces too.
DK_INLINE void copy_async_16_and_prefetch(void *shared, const void *global) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}
DK_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> DK_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// ldmatrix: lanes 8i to 8i + 7 each name a 16-byte row of matrix i.
#define DK_LDMATRIX(name, modifier)                                                                \
  DK_INLINE void name(u32(&r)[4], const void *row) {                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];"       \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                                  \
                 : "r"(shared_address(row))                                                        \
                 : "memory");                                                                      \
  }                                                                                                \
  DK_INLINE void name(u32(&r)[2], const void *row) {                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0,%1}, [%2];"             \
                 : "=r"(r[0]), "=r"(r[1])                                                          \
                 : "r"(shared_address(row))                                                        \
                 : "memory");                                                                      \
  }
DK_LDMATRIX(load_matrices, "")
DK_LDMATRIX(load_matrices_transposed, ".trans")

#define DK_MMA(name, shape, type)                                                                  \
  DK_INLINE void name(float (&c)[4], const u32(&a)[4], const u32(&b)[2]) {                         \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                            \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                       \
  }
DK_MMA(mma_tf32, "m16n8k8", "tf32")
DK_MMA(mma_bf16, "m16n8k16", "bf16")
DK_MMA(mma_fp16, "m16n8k16", "f16")

DK_INLINE void prefetch_line(const void *global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// The tensor cores would truncate, which biases every product toward zero.
DK_INLINE u32 round_to_tf32(float value) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

DK_INLINE u32 round_to_bf16_pair(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DK_INLINE u32 round_to_fp16_pair(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
DK_INLINE float widen_fp16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Tells the compiler that all lanes have this value. All must call it.
DK_INLINE int same_in_warp(int value) { return __shfl_sync(~0u, value, 0); }

DK_INLINE void pause(u32 nanoseconds) { asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds)); }

// The larger of the value and 0, or NaN, in one instruction.
DK_INLINE float rectified(float value) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
}

// Within 2^-11 of the value, as a rounding to TF32 is, in one instruction.
DK_INLINE float rough_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// What follows needs sm_90: the first part a cluster, and the second sm_90a.

// A barrier for the cluster's threads. It orders no memory, which would cost a microsecond.
DK_INLINE void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DK_INLINE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A tally in shared memory counts the bytes that other blocks send, in rounds. Others may send
// once this thread has arrived at the cluster's barrier.
DK_INLINE void open_tally(u64 *tally) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(tally)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
// One thread says how many bytes end the round. They may come first.
DK_INLINE void expect_bytes(u64 *tally, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(tally)),
      "r"(bytes)
      : "memory");
}
DK_INLINE void await_bytes(u64 *tally, int round) {
  asm volatile("{ .reg .pred done; again:"
               "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
                   shared_address(tally)),
               "r"(round & 1)
               : "memory");
}
DK_INLINE u32 address_in_block(const void *shared, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}
// Stores words at the same place in the cluster's block `rank`, and counts them in its tally.
DK_INLINE void send_to_block(void *shared, const u32 (&r)[4], u64 *tally, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
               "[%0], {%1,%2,%3,%4}, [%5];" ::"r"(address_in_block(shared, rank)),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(address_in_block(tally, rank))
               : "memory");
}

DK_INLINE void send_to_block(void *shared, const u32 (&r)[2], u64 *tally, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 "
               "[%0], {%1,%2}, [%3];" ::"r"(address_in_block(shared, rank)),
               "r"(r[0]), "r"(r[1]), "r"(address_in_block(tally, rank))
               : "memory");
}
DK_INLINE void copy_in_bulk(void *shared, const void *global, int bytes, u64 *tally) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes), "r"(shared_address(tally))
               : "memory");
}
// Copies to the same place in both blocks of a cluster of two, and counts the bytes in each tally.
DK_INLINE void copy_to_both(void *shared, const void *global, int bytes, u64 *tally) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(tally)), "h"((unsigned short)3)
      : "memory");
}

// Lets `group_mma` see this thread's stores to shared memory, once a barrier has followed.
DK_INLINE void show_to_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
DK_INLINE void begin_group_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DK_INLINE void commit_group_mmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int pending> DK_INLINE void await_group_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}
// Stops the compiler from moving a use of the sums across one of the calls above.
template <int n> DK_INLINE void pin(float (&c)[n]) {
#pragma unroll
  for (int i = 0; i < n; i++)
    asm volatile("" : "+f"(c[i])::"memory");
}

// Has an address worked out here, where that takes no time from anything.
template <class T> DK_INLINE void pin(T *&address) { asm volatile("" : "+l"(address)); }

// The lower word of a matrix descriptor: the address, and the 128 bytes from a block to the next
// along k. It counts in units of 16 bytes.
DK_INLINE u32 describe(const void *shared) {
  return (shared_address(shared) >> 4 & 0x3FFF) | 128 >> 4 << 16;
}

// Four warps' TF32 product of 64 x 8 in registers and n x 8 in shared memory, unswizzled, where
// `band` bytes lie between each 8 lines and the next. It ends only when it is awaited.
#define DK_FOUR(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define DK_SIXTEEN(i) DK_FOUR(i), DK_FOUR(i + 4), DK_FOUR(i + 8), DK_FOUR(i + 12)
#define DK_GROUP_MMA(n, sums, operands, ...)                                                       \
  template <int band>                                                                              \
  DK_INLINE void group_mma(float (&c)[n / 2], const u32(&a)[4], u32 described) {                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" sums "}, " operands   \
                 ", 1, 1, 1;"                                                                      \
                 : __VA_ARGS__                                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),                                     \
                   "l"(u64(band >> 4) << 32 | described));                                         \
  }
#define DK_SUMS_1 "%0,%1,%2,%3"
#define DK_SUMS_2 DK_SUMS_1 ",%4,%5,%6,%7"
#define DK_SUMS_3 DK_SUMS_2 ",%8,%9,%10,%11"
#define DK_SUMS_4 DK_SUMS_3 ",%12,%13,%14,%15"
#define DK_SUMS_5 DK_SUMS_4 ",%16,%17,%18,%19"
#define DK_SUMS_6 DK_SUMS_5 ",%20,%21,%22,%23"
#define DK_SUMS_7 DK_SUMS_6 ",%24,%25,%26,%27"
#define DK_SUMS_8 DK_SUMS_7 ",%28,%29,%30,%31"
#define DK_SUMS_16                                                                                 \
  DK_SUMS_8 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%"   \
            "52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define DK_SUMS_25                                                                                 \
  DK_SUMS_16 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%"  \
             "84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99"
DK_GROUP_MMA(8, DK_SUMS_1, "{%4,%5,%6,%7}, %8", DK_FOUR(0))
DK_GROUP_MMA(16, DK_SUMS_2, "{%8,%9,%10,%11}, %12", DK_FOUR(0), DK_FOUR(4))
DK_GROUP_MMA(24, DK_SUMS_3, "{%12,%13,%14,%15}, %16", DK_FOUR(0), DK_FOUR(4), DK_FOUR(8))
DK_GROUP_MMA(32, DK_SUMS_4, "{%16,%17,%18,%19}, %20", DK_SIXTEEN(0))
DK_GROUP_MMA(40, DK_SUMS_5, "{%20,%21,%22,%23}, %24", DK_SIXTEEN(0), DK_FOUR(16))
DK_GROUP_MMA(48, DK_SUMS_6, "{%24,%25,%26,%27}, %28", DK_SIXTEEN(0), DK_FOUR(16), DK_FOUR(20))
DK_GROUP_MMA(56, DK_SUMS_7, "{%28,%29,%30,%31}, %32", DK_SIXTEEN(0), DK_FOUR(16), DK_FOUR(20),
             DK_FOUR(24))
DK_GROUP_MMA(64, DK_SUMS_8, "{%32,%33,%34,%35}, %36", DK_SIXTEEN(0), DK_SIXTEEN(16))
DK_GROUP_MMA(128, DK_SUMS_16, "{%64,%65,%66,%67}, %68", DK_SIXTEEN(0), DK_SIXTEEN(16),
             DK_SIXTEEN(32), DK_SIXTEEN(48))
DK_GROUP_MMA(200, DK_SUMS_25, "{%100,%101,%102,%103}, %104", DK_SIXTEEN(0), DK_SIXTEEN(16),
             DK_SIXTEEN(32), DK_SIXTEEN(48), DK_SIXTEEN(64), DK_SIXTEEN(80), DK_FOUR(96))

// A block's two warp groups can take turns. These order no memory: they only pace the groups.
DK_INLINE void await_turn(int group) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
}
DK_INLINE void give_turn(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory");
}

} // namespace dk
