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

} // namespace dk
