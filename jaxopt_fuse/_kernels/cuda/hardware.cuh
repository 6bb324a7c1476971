// The instructions that C++ has no spelling for. A test that runs a kernel on a CPU has its own.

#ifdef __CUDACC__
FUNCTION void* shared_memory() {
  extern __shared__ Vector memory[];
  return memory;
}

FUNCTION float from_f16(u16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}
FUNCTION u16 to_f16(float x) {
  u16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}

// Within one ulp, and without the branch of a division.
FUNCTION float reciprocal(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

FUNCTION void prefetch(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }

FUNCTION void before_next_try() {}
FUNCTION u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Two words of global memory, each of which other blocks see whole or not at all.
FUNCTION void publish(u64* place, u64 first, u64 second) {
  asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(place), "l"(first), "l"(second));
}
FUNCTION void peek(const u64* place, u64& first, u64& second) {
  asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(place));
}
#endif

#if __CUDA_ARCH__ >= 800
// A warp's `sums += a * b`, for 16 rows of `a`, 8 columns of `b`, and 32 bytes between them.
#define MMA(Name, form) \
  FUNCTION void mma_##Name(float (&sums)[4], Vector a, u32 b0, u32 b1) { \
    asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1)); \
  }
MMA(bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(f16, "m16n8k16.row.col.f32.f16.f16.f32")
MMA(tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
#endif

#if __CUDA_ARCH__ >= 900
FUNCTION u32 shared_address(const void* place) { return __cvta_generic_to_shared(place); }
FUNCTION u32 address_in(int rank, const void* place) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(place)), "r"(rank));
  return address;
}
FUNCTION void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// A counter in shared memory goes on to its next phase once the bytes that it expects have come.
FUNCTION void start_counter(u64* counter) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(counter)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
FUNCTION void expect_bytes(u64* counter, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(counter)), "r"(bytes) : "memory");
}
FUNCTION bool is_over(u64* counter, u32 phase) {
  u32 over;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(over) : "r"(shared_address(counter)), "r"(phase & 1) : "memory");
  return over;
}
// Stores `x` where another block of the cluster has `place`, and tells that block's `counter`.
FUNCTION void send(int rank, Vector* place, u64* counter, Vector x) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(address_in(rank, place)), "r"(address_in(rank, counter)),
               "r"(x.words[0]), "r"(x.words[1]), "r"(x.words[2]), "r"(x.words[3]) : "memory");
}
#endif
