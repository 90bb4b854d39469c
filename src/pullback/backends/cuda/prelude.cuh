// What every kernel builds on. It includes no header, so NVRTC needs nothing else.

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

#define INLINE __device__ __forceinline__

template <class To, class From> INLINE To from_bits(const From& x) {
    To result;
    memcpy(&result, &x, sizeof result);
    return result;
}

#ifdef __CUDACC__
INLINE uint16 half_bits(float x) {
    uint16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
INLINE float half_value(uint16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
#endif

// Floats of 16 bits are only stored: each operation widens its operands, and rounds its result.
struct float16 {
    uint16 bits;
    float16() = default;
    INLINE explicit float16(float x) : bits(half_bits(x)) {}
    INLINE explicit operator float() const { return half_value(bits); }
};
struct bfloat16 {
    uint16 bits;
    bfloat16() = default;
    INLINE explicit bfloat16(float x) {
        const uint32 wide = from_bits<uint32>(x);
        bits = x != x ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    }
    INLINE explicit operator float() const { return from_bits<float>(uint32(bits) << 16); }
};

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack { T at[N]; };

// The elementwise primitives, with NumPy's results at the edges. Integers wrap, so they are combined unsigned.
namespace op {
template <class T> constexpr bool is_float = T(1.5) != T(1);
template <class T> constexpr bool is_signed = T(-1) < T(0);

#define UNARY(name) template <class T> INLINE T name(T a)
#define BINARY(name) template <class T> INLINE T name(T a, T b)
#define COMPARISON(name, sign) template <class T> INLINE bool name(T a, T b) { return a sign b; }
#define ARITHMETIC(name, sign) \
    BINARY(name) { if constexpr (is_float<T>) return a sign b; else return T(uint64(a) sign uint64(b)); }

COMPARISON(equal, ==) COMPARISON(not_equal, !=) COMPARISON(less, <) COMPARISON(less_equal, <=)
ARITHMETIC(add, +) ARITHMETIC(add_terms, +) ARITHMETIC(subtract, -) ARITHMETIC(multiply, *)
BINARY(divide) { return a / b; }
BINARY(scale) { return a != 0 && b != 0 ? a * b : T(0); }
BINARY(maximum) { return b != b || b > a ? b : a; }
BINARY(minimum) { return b != b || b < a ? b : a; }
UNARY(negative) { if constexpr (is_float<T>) return -a; else return T(0 - uint64(a)); }
UNARY(absolute) { if constexpr (is_float<T>) return fabs(a); else return a < T(0) ? negative(a) : a; }
UNARY(sign) { return a > T(0) ? T(1) : a < T(0) ? T(-1) : a + T(0); }

BINARY(bitwise_and) { return a & b; }
BINARY(bitwise_xor) { return a ^ b; }
BINARY(bitwise_or) { return a | b; }
INLINE float bitwise_or(float a, float b) { return from_bits<float>(from_bits<uint32>(a) | from_bits<uint32>(b)); }
INLINE double bitwise_or(double a, double b) { return from_bits<double>(from_bits<uint64>(a) | from_bits<uint64>(b)); }
UNARY(bitwise_not) { return ~a; }
INLINE bool bitwise_not(bool a) { return !a; }
BINARY(left_shift) { return uint64(b) < 8 * sizeof(T) ? T(uint64(a) << b) : T(0); }
BINARY(right_shift) { return uint64(b) < 8 * sizeof(T) ? T(a >> b) : a < T(0) ? T(-1) : T(0); }

BINARY(remainder) {
    T left;
    if constexpr (is_float<T>) {
        left = fmod(a, b);
        if (left == 0) return copysign(T(0), b);
    } else {
        if (b == 0 || (is_signed<T> && b == T(-1))) return 0;
        left = a % b;
    }
    return left != 0 && (left < T(0)) != (b < T(0)) ? left + b : left;
}
BINARY(floor_divide) {
    if constexpr (is_float<T>) {
        const T left = fmod(a, b), whole = rint((a - left) / b - T(left != 0 && (left < 0) != (b < 0)));
        return b == 0 ? a / b : whole == 0 ? copysign(T(0), a / b) : whole;
    } else {
        if (b == 0) return 0;
        if (is_signed<T> && b == T(-1)) return negative(a);
        return a / b - (a % b != 0 && (a < T(0)) != (b < T(0)));
    }
}
BINARY(power) {
    if constexpr (is_float<T>) {
        return pow(a, b);
    } else {
        T result = 1;
        for (; b > 0; b >>= 1, a = multiply(a, a)) result = b & 1 ? multiply(result, a) : result;
        return result;
    }
}

// A NaN or a value out of range gives the most negative integer, as on the CPU, and so is no valid index.
template <class To, class From> INLINE To truncated(From x) {
    if (sizeof(To) < 4 || (sizeof(To) == 4 && is_signed<To>)) return To(fabs(x) < From(0x1p31) ? int32(x) : 1u << 31);
    if (sizeof(To) == 8 && !is_signed<To> && x >= From(0x1p63) && x < From(0x1p64)) return To(x);
    return To(fabs(x) < From(0x1p63) ? int64(x) : 1ull << 63);
}
}  // namespace op

// Unless guarded, differs from `op::scale` only where it gives NaN, and takes a third of the instructions.
struct Attempt {
    bool guarded, spoiled = false;
    template <class T> INLINE T operator()(T a, T b) {
        if (guarded) return op::scale(a, b);
        const T product = a * b;
        spoiled |= product != product;
        return product;
    }
};
template <class T, int N> struct Copy { T at[N]; };
template <class T, int N> INLINE Copy<T, N> copy_of(const T (&x)[N]) { return from_bits<Copy<T, N>>(x); }
template <class T, int N> INLINE void restore(T (&x)[N], const Copy<T, N>& old) { memcpy(x, &old, sizeof x); }

// Of one call, zeroed before it. `executable.py` has the same layout.
struct Status {
    int64 stop;     // the first reason to: the number of a failure from 1, FULL, or -1 for Ctrl-C
    int64 refused;  // the value that the failure was about
    int64 halted;   // some statements have not run, so later ones would read what nobody wrote
    uint64 arrived, round;
    int64 message[2];
    INLINE int64& wanted(int stack) { return reinterpret_cast<int64*>(this + 1)[stack]; }
};
constexpr int64 FULL = -2;

template <class T> INLINE T fresh(T& x) { return *static_cast<volatile T*>(&x); }

// A kernel that has failed goes on, with zero in place of the value, so that no barrier lacks a thread.
INLINE void fail(Status* status, int64 reason, int64 value) {
    if (atomicCAS(reinterpret_cast<uint64*>(&status->stop), 0ull, uint64(reason)) == 0) status->refused = value;
}
INLINE void overflow(Status* status, int stack, int64 entries) {
    fail(status, FULL, 0);
    status->wanted(stack) = entries;
    status->halted = 1;
}
INLINE bool halts(Status* status) {
    if (!fresh(status->stop)) return false;
    status->halted = 1;
    return true;
}

INLINE void add_atomically(int64* total, int64 x) { atomicAdd(reinterpret_cast<uint64*>(total), uint64(x)); }
template <class T> INLINE void add_atomically(T* total, T x) { atomicAdd(total, x); }

// Of 64-bit types only.
template <class T, T combine(T, T)> INLINE void combine_atomically(T* total, T x) {
    for (uint64 *word = reinterpret_cast<uint64*>(total), old = fresh(*word), seen;; old = seen) {
        const uint64 next = from_bits<uint64>(combine(from_bits<T>(old), x));
        if (next == old || (seen = atomicCAS(word, old, next)) == old) return;
    }
}
template <class T> INLINE void maximum_atomically(T* total, T x) { combine_atomically<T, op::maximum>(total, x); }
template <class T> INLINE void minimum_atomically(T* total, T x) { combine_atomically<T, op::minimum>(total, x); }

// The threads of a block or, in a cooperative launch, of the grid. One leads: it runs what is not shared out, and takes
// every decision for all, so that they meet at the same barriers.
template <bool GRID> struct Team {
    Status* status;
    int turn;  // a message is overwritten only after a further barrier, by when all have read it

    INLINE bool leads() const { return threadIdx.x == 0 && (!GRID || blockIdx.x == 0); }

    INLINE void wait() {
        __syncthreads();
        if constexpr (GRID) {
            if (threadIdx.x == 0) {
                const uint64 round = fresh(status->round);
                __threadfence();
                if (atomicAdd(&status->arrived, 1ull) == gridDim.x - 1) {
                    status->arrived = 0;
                    __threadfence();
                    atomicAdd(&status->round, 1ull);
                }
                while (fresh(status->round) == round) __nanosleep(20);
                __threadfence();
            }
            __syncthreads();
        }
    }

    INLINE int64 share(int64 x) {
        __shared__ int64 nearby[2];
        volatile int64* message = (GRID ? status->message : nearby) + (turn ^= 1);
        if (leads()) *message = x;
        wait();
        return *message;
    }
};

INLINE void* warp_totals() {  // no template, so that a kernel has it only once
    __shared__ uint64 totals[32];
    return totals;
}

// Combines a value from each thread of a block of whole warps, always in the same order. The first has the result.
template <int THREADS, class T, class Combine> INLINE T across_block(T x, Combine combine) {
    T* warps = static_cast<T*>(warp_totals());
#pragma unroll
    for (int distance = 16; distance; distance /= 2) x = combine(x, T(__shfl_down_sync(~0u, +x, distance)));
    if (THREADS == 32) return x;
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    if (threadIdx.x == 0)
        for (unsigned warp = 1; warp < THREADS / 32; warp++) x = combine(x, warps[warp]);
    __syncthreads();
    return x;
}
