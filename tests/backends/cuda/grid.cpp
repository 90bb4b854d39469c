// Runs a grid on the CPU. Each thread of a block is a coroutine that runs until it must wait for others.
//
// No thread is ever in step with another unless a barrier says so, and the order of warps and lanes changes after every
// barrier, so a barrier that is missing shows as a wrong result.

#undef _FORTIFY_SOURCE  // which refuses a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

struct Dimensions { unsigned x; };
__thread Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr size_t STACK_BYTES = 256 << 10;
enum State { READY, SHUFFLE, BARRIER, DONE };
using Kernel = void (*)(long long*);

struct Thread {
    jmp_buf resume;
    bool started;
    State state;
    unsigned long long offered;
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
};

thread_local std::vector<Thread> threads(256);
thread_local jmp_buf scheduler;
thread_local Kernel kernel;
thread_local long long* arguments;

void suspend(State state) {
    threads[threadIdx.x].state = state;
    if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

// A context only starts a thread on its stack, as switching to one costs a system call.
void resume(Thread& thread) {
    if (_setjmp(scheduler)) return;
    if (thread.started) _longjmp(thread.resume, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {thread.stack.get(), 0, STACK_BYTES};
    makecontext(&context, [] { for (;;) kernel(arguments), suspend(DONE); }, 0);
    thread.started = true;
    setcontext(&context);
}

// Where all the lanes of a warp have got to, or READY if they part ways.
State run_warp(unsigned first, unsigned lanes, bool backwards) {
    for (;;) {
        for (unsigned n = 0; n < lanes; n++) {
            threadIdx.x = first + (backwards ? lanes - 1 - n : n);
            resume(threads[threadIdx.x]);
        }
        const State state = threads[first].state;
        for (unsigned n = 0; n < lanes; n++)
            if (threads[first + n].state != state || (state == SHUFFLE && lanes != 32)) return READY;
        if (state != SHUFFLE) return state;
    }
}

bool run_block(Kernel entry, long long* words, unsigned block, unsigned blocks, unsigned size) {
    kernel = entry, arguments = words, blockIdx.x = block, gridDim.x = blocks, blockDim.x = size;
    for (Thread& thread : threads) thread.started &= thread.state == DONE;
    const unsigned warps = (size + 31) / 32;
    for (bool backwards = block % 2;; backwards = !backwards) {
        State all = READY;
        for (unsigned n = 0; n < warps; n++) {
            const unsigned first = 32 * (backwards ? warps - 1 - n : n);
            const State state = run_warp(first, std::min(32u, size - first), backwards);
            if (state == READY || (n && state != all)) return false;
            all = state;
        }
        if (all == DONE) return true;
    }
}

}  // namespace

extern "C" {

void __syncthreads() { suspend(BARRIER); }
void __nanosleep(unsigned) { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

unsigned long long shuffle_down(unsigned mask, unsigned long long bits, int distance) {
    if (mask != ~0u) __builtin_trap();
    threads[threadIdx.x].offered = bits;
    suspend(SHUFFLE);
    if (threadIdx.x % 32 + distance < 32) bits = threads[threadIdx.x + distance].offered;
    suspend(SHUFFLE);
    return bits;
}

unsigned short half_bits(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
float half_value(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

// Whether the threads of each block all met at the same barriers. Only blocks launched `together` run at once.
bool launch(Kernel entry, long long* words, unsigned blocks, unsigned size, bool together) {
    std::atomic<bool> sound = true;
    std::vector<std::thread> running;
    for (unsigned block = blocks; block--;) {
        auto run = [&, block] { if (!run_block(entry, words, block, blocks, size)) sound = false; };
        together ? void(running.emplace_back(run)) : run();
    }
    for (std::thread& thread : running) thread.join();
    return sound;
}
}
