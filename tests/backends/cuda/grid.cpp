// Runs a grid on the CPU, one launch at a time. Each thread is a coroutine that runs until it must wait for others.
//
// No thread is ever in step with another unless a barrier says so, and the order of blocks, warps and lanes changes
// after every barrier, so a barrier that is missing shows as a wrong result.

#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Dimensions { unsigned x; };
Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned THREADS = 1024, RESIDENT = 8;  // at most: in a block, and blocks that run together
constexpr size_t STACK_BYTES = 257 * 1024 + 64;   // no power of two, or the stacks' tops would share a cache line's set
enum State { DONE, READY, SHUFFLE, BARRIER, NAP, DIVERGED };

struct Coroutine {
    void* place[5];
    char* stack;
    State state;
};
struct Thread : Coroutine {
    unsigned long long offered[2];  // a lane that runs ahead makes its next offer in the other
    bool turn;
};
struct Block : Coroutine {
    Thread threads[THREADS];
    char* shared;  // its shared memory, while another block runs
} blocks[RESIDENT], *block;

Coroutine host;
void (*kernel)(long long*);
long long* arguments;
unsigned naps;  // since any thread last got anywhere

[[gnu::noipa]] void jump(Coroutine& to) { __builtin_longjmp(to.place, 1); }

// A context only starts a coroutine on its stack, as switching to one costs a system call.
[[gnu::noipa]] void start(Coroutine& to, void (*body)()) {
    if (!to.stack) to.stack = static_cast<char*>(malloc(STACK_BYTES));
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {to.stack, 0, STACK_BYTES};
    makecontext(&context, body, 0);
    setcontext(&context);
}

[[gnu::noipa]] void resume(Coroutine& from, Coroutine& to, void (*body)()) {
    if (!__builtin_setjmp(from.place)) to.place[1] ? jump(to) : start(to, body);
}

[[gnu::noipa]] void suspend(Coroutine& from, Coroutine& to, State state) {
    from.state = state;
    if (!__builtin_setjmp(from.place)) jump(to);
}

void wait(State state) { suspend(block->threads[threadIdx.x], *block, state); }

void run_thread() {
    for (;;) kernel(arguments), wait(DONE);
}

// Where all the lanes of a warp have got to.
State run_warp(unsigned first, unsigned lanes, bool backwards) {
    for (Thread* threads = block->threads;;) {
        for (unsigned n = 0; n < lanes; n++) {
            const unsigned lane = first + (backwards ? lanes - 1 - n : n);
            for (;; suspend(*block, host, NAP)) {
                threadIdx.x = lane;
                resume(*block, threads[lane], run_thread);
                if (threads[lane].state != NAP) break;
            }
        }
        const State state = threads[first].state;
        for (unsigned n = 0; n < lanes; n++)
            if (threads[first + n].state != state || (state == SHUFFLE && lanes != 32)) return DIVERGED;
        if (state != SHUFFLE) return state;
    }
}

State run_warps() {
    const unsigned warps = (blockDim.x + 31) / 32;
    for (unsigned n = 0; n < blockDim.x; n++) block->threads[n].turn = false;
    for (bool backwards = blockIdx.x % 2;; backwards = !backwards, naps = 0) {
        State all = DIVERGED;
        for (unsigned n = 0; n < warps; n++) {
            const unsigned first = 32 * (backwards ? warps - 1 - n : n), left = blockDim.x - first;
            const State state = run_warp(first, left < 32 ? left : 32, backwards);
            if (state == DIVERGED || (n && state != all)) return DIVERGED;
            all = state;
        }
        if (all == DONE) return DONE;
    }
}

void run_block() {
    for (;;) suspend(*block, host, run_warps());
}

// Each block runs until it naps, waiting for the others. So the last to reach a barrier is the first to leave it.
bool run_together(unsigned first, unsigned count, char* shared, size_t bytes) {
    for (unsigned n = 0; n < count; n++) blocks[n].state = READY;
    naps = 0;
    for (unsigned left = count, n = count - 1; left; n = (n + count - 1) % count) {
        block = blocks + n, blockIdx.x = first + n;
        if (block->state == DONE) continue;
        block->state == READY ? memset(shared, 0xFF, bytes) : memcpy(shared, block->shared, bytes);
        resume(host, *block, run_block);
        if (block->state == DIVERGED || ++naps > 100) return false;
        if (block->state == DONE) left--;
        else memcpy(block->shared = static_cast<char*>(realloc(block->shared, bytes + 1)), shared, bytes);
    }
    return true;
}

}  // namespace

extern "C" {

void __syncthreads() { wait(BARRIER); }
void nap(unsigned) { wait(NAP); }

unsigned long long shuffle(unsigned mask, unsigned long long bits, unsigned lane) {
    if (mask != ~0u) __builtin_trap();
    Thread& self = block->threads[threadIdx.x];
    self.offered[self.turn ^= 1] = bits;
    wait(SHUFFLE);
    return lane < 32 ? block->threads[threadIdx.x / 32 * 32 + lane].offered[self.turn] : bits;
}

unsigned short half_bits(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
float half_value(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

// Whether all threads met at the same barriers. The kernels' shared memory lies from `shared[0]` to `shared[1]`.
bool launch(void (*entry)(long long*), long long* words, char** shared, unsigned count, unsigned size, bool together) {
    kernel = entry, arguments = words, gridDim.x = count, blockDim.x = size;
    const unsigned step = together ? count : 1;
    bool sound = size <= THREADS && step <= RESIDENT;
    for (unsigned end = count; sound && end; end -= step)
        sound = run_together(end - step, step, shared[0], shared[1] - shared[0]);
    for (unsigned n = 0; !sound && n < RESIDENT; n++) {  // they start afresh
        memset(blocks[n].place, 0, sizeof host.place);
        for (Thread& thread : blocks[n].threads) memset(thread.place, 0, sizeof host.place);
    }
    return sound;
}
}
