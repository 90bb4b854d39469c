// What CUDA gives a kernel, for a C++ compiler on the CPU. `grid.cpp` runs the threads.

struct Dimensions { unsigned x; };
extern __thread Dimensions threadIdx, blockIdx, blockDim, gridDim;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __thread  // a block runs on one thread of the operating system
#define memcpy __builtin_memcpy

extern "C" void __syncthreads();
extern "C" void __nanosleep(unsigned);
extern "C" unsigned long long shuffle_down(unsigned mask, unsigned long long bits, int distance);

template <class T> T __shfl_down_sync(unsigned mask, T x, int distance) {
    unsigned long long bits = 0;
    memcpy(&bits, &x, sizeof x);
    bits = shuffle_down(mask, bits, distance);
    memcpy(&x, &bits, sizeof x);
    return x;
}

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <class T> T atomicCAS(T* at, T expected, T x) { return __sync_val_compare_and_swap(at, expected, x); }
template <class T> T atomicAdd(T* at, T x) {
    T old = *at, sum;
    do sum = old + x;
    while (!__atomic_compare_exchange(at, &old, &sum, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}

extern "C" unsigned short half_bits(float);
extern "C" float half_value(unsigned short);

// <cmath> would take longer to compile than most kernels.
#define ONE(name) extern "C" double name(double); extern "C" float name##f(float); \
    inline float name(float x) { return name##f(x); }
#define TWO(name) extern "C" double name(double, double); extern "C" float name##f(float, float); \
    inline float name(float x, float y) { return name##f(x, y); }
ONE(fabs) ONE(sqrt) ONE(cbrt) ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(erf) ONE(erfc) ONE(lgamma)
ONE(exp) ONE(exp2) ONE(expm1) ONE(log) ONE(log2) ONE(log10) ONE(log1p)
ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan) ONE(sinh) ONE(cosh) ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh)
TWO(atan2) TWO(hypot) TWO(copysign) TWO(fmod) TWO(pow)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);

// Every parameter of a kernel is a pointer or a 64-bit integer.
template <int... N> struct Positions {};
template <class... T, int... N> void unpack(void (*kernel)(T...), long long* words, Positions<N...>) {
    kernel((T)words[N]...);
}
template <class... T> void invoke(void (*kernel)(T...), long long* words) {
    if (words[0] != sizeof...(T)) __builtin_trap();
    unpack(kernel, words + 1, Positions<__integer_pack(int(sizeof...(T)))...>());
}
