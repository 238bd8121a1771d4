// Runs the real CUDA kernels on the host. Each thread of a block is a fiber, and they advance in lockstep.
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__
#define __shared__ static

struct uint4 {
    unsigned x, y, z, w;
};
static struct {
    unsigned x;
} threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, fibers[256];
static unsigned round_number, posted[2][256];

static void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }
static void __syncwarp() { __syncthreads(); }

// Returns the values that the lanes of this thread's warp passed in.
static const unsigned* exchange(unsigned value) {
    unsigned* values = posted[round_number % 2];
    values[threadIdx.x] = value;
    __syncthreads();
    return values + threadIdx.x / 32 * 32;
}

static unsigned __shfl_sync(unsigned, unsigned value, int lane) { return exchange(value)[lane]; }
static unsigned __reduce_max_sync(unsigned, unsigned value) {
    const unsigned* lanes = exchange(value);
    return *std::max_element(lanes, lanes + 32);
}
static unsigned __reduce_add_sync(unsigned, unsigned value) {
    const unsigned* lanes = exchange(value);
    unsigned sum = 0;
    for (int lane = 0; lane < 32; ++lane) sum += lanes[lane];
    return sum;
}
static unsigned __ballot_sync(unsigned mask, bool vote) {
    return __reduce_add_sync(mask, unsigned(vote) << threadIdx.x % 32);
}

template <class T>
static void atomicAdd(T* at, T value) {
    *at += value;
}
template <class T>
static void atomicMax(T* at, T value) {
    *at = std::max(*at, value);
}
template <class T>
static T atomicExch(T* at, T value) {
    std::swap(*at, value);
    return value;
}
static unsigned atomicInc(unsigned* at, unsigned last) { return atomicExch(at, *at >= last ? 0 : *at + 1); }

// A GPU faults on a misaligned load.
template <class T>
static T __ldg(const T* at) {
    return size_t(at) % sizeof(T) ? std::abort(), *at : *at;
}
static double __ldcg(const double* at) { return *at; }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int __ffs(unsigned bits) { return __builtin_ffs(int(bits)); }
static double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
static long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
static unsigned __vmaxu2(unsigned a, unsigned b) {
    return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xffff, b & 0xffff);
}
static unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}
static unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)b << 32 | a;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

#ifdef VARIANT
#include "sketch_kernel.cu"
#else
#define VARIANT 0
#define CENSUS
#include "cuda_kernel.cu"
#endif

using namespace tensorsan;

static const void* argument;
static int launched_variant;
static bool finished[kThreads];
alignas(16) static char stacks[kThreads][32 << 10];

// One library has all of a census's variants, or one of a sketch's.
static void thread_main() {
#ifdef CENSUS
    if (launched_variant == 0) run(*static_cast<const Single*>(argument));
    else run(*static_cast<const Table<kLongTable>*>(argument));
#else
    tensorsan_sketch(*static_cast<const Argument*>(argument));
#endif
    finished[threadIdx.x] = true;
}

extern "C" size_t argument_bytes(int variant) {
    if (variant == VARIANT) return sizeof(Argument);
    return variant == 1 ? sizeof(Table<kShortTable>) : sizeof(Table<kLongTable>);
}

extern "C" void launch(int variant, unsigned blocks, const void* given) {
    argument = given, launched_variant = variant, gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (unsigned thread = 0; thread < kThreads; ++thread) {
            getcontext(&fibers[thread]);
            fibers[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
            fibers[thread].uc_link = &scheduler;
            makecontext(&fibers[thread], thread_main, 0);
            finished[thread] = false;
        }
        for (; std::count(finished, finished + kThreads, false); ++round_number)
            for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x)
                if (!finished[threadIdx.x]) swapcontext(&scheduler, &fibers[threadIdx.x]);
    }
}
