/* Collectives between the ranks of an MPI job. Eager and compiled code share this one routine, so they can meet.
 *
 * Every collective starts with the ranks comparing their requests. If those differ, all of them learn so and none
 * goes on, where MPI alone would hang or mix unrelated data.
 *
 * Nothing here is built against MPI. distributed/world.py fills `pb_world` with the routines and handles of the library
 * that mpi4py loaded. A handle is an int or a pointer, by library, and an intptr_t is passed as either would be.
 */
#include "runtime.h"

#include <sched.h>
#include <string.h>

#define EXPORTED __attribute__((visibility("default")))

typedef intptr_t Handle;

enum { SUM, GATHER, BROADCAST, LEAVE };
enum { MISMATCH = -1, OVERLAP = -2 };
enum { YIELD_NS = 1000 * 1000, NAP_NS = 50 * 1000 };

typedef struct {
    int64_t kind, count, item_bytes, is_float, root;
    int64_t cause; /* the ticket of the collective that this is a derivative of, or 0 */
    char text[80]; /* for error messages, and whatever else must agree */
} Request;

EXPORTED struct {
    int64_t rank, size;
    int64_t limit;     /* the most that one MPI call may count */
    Request *requests; /* each rank's latest */
    Handle ranks, in_place, sum, byte;
    Handle types[2][9]; /* by `is_float` and `item_bytes`; integers are unsigned, so that they wrap */
    int (*iallgather)(const void *, int, Handle, void *, int, Handle, Handle, Handle *);
    int (*test)(Handle *, int *, void *);
    int (*allgather)(Handle, int, Handle, void *, int, Handle, Handle);
    int (*allreduce)(Handle, void *, int, Handle, Handle, Handle);
    int (*bcast)(void *, int, Handle, int, Handle);
} pb_world;

static atomic_bool busy;
static int64_t tickets;

/* Ranks wait for each other here, so it leaves the core to others, which MPI's own waiting does not. */
static bool agreed(const Request *own) {
    Handle pending = 0, byte = pb_world.byte;
    int64_t status[16], start = now_ns();
    pb_world.iallgather(own, sizeof *own, byte, pb_world.requests, sizeof *own, byte, pb_world.ranks, &pending);
    for (int done = 0; pb_world.test(&pending, &done, status), !done;)
        now_ns() - start < YIELD_NS ? sched_yield() : nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
    for (int64_t rank = 0; rank < pb_world.size; rank++)
        if (memcmp(pb_world.requests + rank, own, sizeof *own)) return false;
    return true;
}

static int piece(int64_t left) { return (int)(left < pb_world.limit ? left : pb_world.limit); }

static void broadcast(char *data, int64_t bytes, int64_t root) {
    for (int64_t done = 0; done < bytes; done += pb_world.limit)
        pb_world.bcast(data + done, piece(bytes - done), pb_world.byte, (int)root, pb_world.ranks);
}

static void transfer(const Request *request, char *data) {
    int64_t bytes = request->count * request->item_bytes;
    if (request->kind == SUM) {
        Handle type = pb_world.types[request->is_float][request->item_bytes];
        for (int64_t done = 0; done < request->count; done += pb_world.limit) {
            char *part = data + done * request->item_bytes;
            pb_world.allreduce(pb_world.in_place, part, piece(request->count - done), type, pb_world.sum, pb_world.ranks);
        }
    } else if (request->kind == GATHER) {
        memmove(data + pb_world.rank * bytes, data, (size_t)bytes);
        if (bytes * pb_world.size <= pb_world.limit)
            pb_world.allgather(pb_world.in_place, 0, pb_world.byte, data, (int)bytes, pb_world.byte, pb_world.ranks);
        else
            for (int64_t rank = 0; rank < pb_world.size; rank++) broadcast(data + rank * bytes, bytes, rank);
    } else if (request->kind == BROADCAST) {
        broadcast(data, bytes, request->root);
    }
}

/* `data` starts with the operand and ends as the result. `ticket` comes as the request's cause, and returns as this
 * collective's number, which is the same on every rank, or as a negative failure. An error within MPI ends the job. */
EXPORTED void pb_exchange(const Request *asked, char *data, int64_t *ticket) {
    if (pb_world.size < 2) return;
    Request request = *asked;
    request.cause = *ticket;
    if (atomic_exchange(&busy, true)) {
        *ticket = OVERLAP;
        return;
    }
    *ticket = agreed(&request) ? ++tickets : MISMATCH;
    if (*ticket > 0) transfer(&request, data);
    busy = false;
}
