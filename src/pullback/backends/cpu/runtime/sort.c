/* A stable argsort of long lines, by radix, and the selection of a few elements from either end of that order.
 *
 * Each element becomes a key: an unsigned integer in the same order. A run of positions is sorted by the leading bits
 * in which its keys differ, packed into one word with the position, so that a pass moves one word for each element.
 * Those that still tie form shorter runs, which are sorted by their own leading bits in turn.
 */
#include "runtime.h"

enum { DOUBLES, SIGNED, UNSIGNED, FLOATS }; /* what the elements are; compiler/lower/sorting.py has the same numbers */
enum { SHORT_RUN = 24, MAX_DIGIT_BITS = 11, MAX_PASSES = 4, TASK_ELEMENTS = 16384 };
enum { SPARE_BITS = 17 }; /* beyond those that count the elements: a double's exponent takes 12 and tells few apart */

static const uint64_t SIGN = (uint64_t)1 << 63, INFINITE = (uint64_t)0x7FF << 52;

/* As in NumPy, the two zeros are equal, and NaN comes last. */
static inline uint64_t key_of_double(uint64_t bits) {
    uint64_t magnitude = bits & ~SIGN;
    return SIGN + (magnitude > INFINITE ? INFINITE + 1 : bits & SIGN ? -magnitude : magnitude);
}

static inline int bit_length(uint64_t number) { return number ? 64 - __builtin_clzll(number) : 0; }

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static void insert_each(const uint64_t *keys, uint64_t *order, int64_t count) {
    for (int64_t next = 1; next < count; next++) {
        uint64_t position = order[next];
        int64_t at = next;
        for (; at > 0 && keys[order[at - 1]] > keys[position]; at--) order[at] = order[at - 1];
        order[at] = position;
    }
}

/* Orders the words by one digit, and keeps the order of those that share it. `starts` has room for every digit. */
static void distribute(const uint64_t *from, uint64_t *to, int64_t count, int shift, int bits, int64_t *starts) {
    uint64_t mask = ((uint64_t)1 << bits) - 1;
    memset(starts, 0, sizeof *starts << bits);
    for (int64_t at = 0; at < count; at++) starts[from[at] >> shift & mask]++;
    for (int64_t digit = 0, total = 0; digit <= (int64_t)mask; digit++) {
        int64_t these = starts[digit];
        starts[digit] = total;
        total += these;
    }
    for (int64_t at = 0; at < count; at++) to[starts[from[at] >> shift & mask]++] = from[at];
}

typedef struct {
    const uint64_t *keys;
    uint64_t *spare;
    int position_bits;
    int64_t starts[1 << MAX_DIGIT_BITS];
} Line;

static void sort_run(Line *line, uint64_t *order, int64_t count) {
    const uint64_t *keys = line->keys;
    if (count <= SHORT_RUN) {
        insert_each(keys, order, count);
        return;
    }
    uint64_t least = UINT64_MAX, most = 0;
    for (int64_t at = 0; at < count; at++) {
        uint64_t key = keys[order[at]];
        least = key < least ? key : least;
        most = key > most ? key : most;
    }
    if (least == most) return;

    int low = line->position_bits, differing = bit_length(most - least);
    int widest = smaller(bit_length(count), MAX_DIGIT_BITS);
    int wanted = smaller(smaller(differing, 64 - low), bit_length(count) + SPARE_BITS);
    int passes = smaller((wanted + widest / 2) / widest + (wanted <= widest / 2), MAX_PASSES);
    int digit_bits = smaller((wanted + passes - 1) / passes, widest);
    int dropped = differing - smaller(wanted, passes * digit_bits);
    for (int64_t at = 0; at < count; at++) order[at] |= (keys[order[at]] - least) >> dropped << low;
    uint64_t *sorted = order, *other = line->spare;
    for (int pass = 0; pass < passes; pass++) {
        uint64_t *from = sorted;
        distribute(from, other, count, low + pass * digit_bits, digit_bits, line->starts);
        sorted = other, other = from;
    }

    /* A run that ties needs the start of `spare`, whose words have been read by then. */
    for (int64_t start = 0, end; start < count; start = end) {
        uint64_t leading = sorted[start] >> low;
        for (end = start; end < count && sorted[end] >> low == leading; end++)
            order[end] = sorted[end] ^ leading << low;
        if (dropped && end - start > 1) sort_run(line, order + start, end - start);
    }
}

typedef struct {
    int64_t kind, lines, length, lines_per_task;
    uint64_t *elements, *order, *spare;
} Job;

static void sort_lines(Context *context, void *env, int64_t task, int64_t worker) {
    (void)context, (void)worker;
    const Job *job = env;
    int64_t length = job->length, first = task * job->lines_per_task;
    Line line;
    line.spare = job->spare + first * length;
    line.position_bits = bit_length(length - 1);
    for (int64_t number = first; number < smaller(first + job->lines_per_task, job->lines); number++) {
        uint64_t *keys = job->elements + number * length, *order = job->order + number * length;
        for (int64_t at = 0; at < length; at++) {
            if (job->kind != UNSIGNED) keys[at] = job->kind == DOUBLES ? key_of_double(keys[at]) : keys[at] ^ SIGN;
            order[at] = at;
        }
        line.keys = keys;
        sort_run(&line, order, length);
    }
}

/* `sizes` are the kind, the number of lines and their length. The elements are overwritten, and `spare` is as large. */
void pb_argsort(Context *context, const int64_t *sizes, uint64_t *elements, uint64_t *order, uint64_t *spare) {
    Job job = {sizes[0], sizes[1], sizes[2], 1 + TASK_ELEMENTS / sizes[2], elements, order, spare};
    pb_parallel(context, sort_lines, &job, (job.lines + job.lines_per_task - 1) / job.lines_per_task);
}

enum { MAX_SELECTED = 512, LEAST_SLACK = 4 };

typedef struct {
    int64_t kind, lines, length, count, from_end, lines_per_task;
    const void *elements;
    uint64_t *chosen;
} Selection;

/* The elements of a line that may yet be chosen. Of those that tie, the better comes first. */
typedef struct {
    int64_t count;
    uint64_t keys[2 * MAX_SELECTED], positions[2 * MAX_SELECTED];
} Candidates;

/* Leaves the `count` with the least keys, in order. */
static void keep_best(Candidates *candidates, int64_t count) {
    uint64_t order[2 * MAX_SELECTED], spare[2 * MAX_SELECTED];
    Line line;
    line.keys = candidates->keys, line.spare = spare, line.position_bits = bit_length(candidates->count - 1);
    for (int64_t at = 0; at < candidates->count; at++) order[at] = at;
    sort_run(&line, order, candidates->count);
    for (int64_t at = 0; at < count; at++) {
        spare[at] = candidates->keys[order[at]];
        order[at] = candidates->positions[order[at]];
    }
    memcpy(candidates->keys, spare, count * sizeof *spare);
    memcpy(candidates->positions, order, count * sizeof *order);
    candidates->count = count;
}

/* One pass, in which most elements cost one comparison with a bar: the worst of the best so far. Whatever beats it is
 * a candidate. When those fill their room, the best are kept and the bar moves. The last two arguments are constants. */
static inline __attribute__((always_inline)) void select_line(const Selection *job, int64_t number, int kind,
                                                              int from_end) {
    int64_t length = job->length, count = job->count, room = count + (count < LEAST_SLACK ? LEAST_SLACK : count);
    const float *floats = (const float *)job->elements + number * length;
    const double *doubles = (const double *)job->elements + number * length;
    Candidates candidates;
    candidates.count = 0;
    double bar = __builtin_nan(""); /* which stops nothing */
    for (int64_t step = 0; step < length; step++) {
        int64_t at = from_end ? length - 1 - step : step;
        double element = kind == FLOATS ? floats[at] : doubles[at];
        if (__builtin_expect(from_end ? element <= bar : element >= bar, 1)) continue;
        uint64_t bits;
        memcpy(&bits, &element, sizeof bits);
        candidates.keys[candidates.count] = from_end ? ~key_of_double(bits) : key_of_double(bits);
        candidates.positions[candidates.count++] = at;
        if (candidates.count < room) continue;
        keep_best(&candidates, count);
        uint64_t worst = candidates.positions[count - 1];
        bar = kind == FLOATS ? floats[worst] : doubles[worst];
    }
    keep_best(&candidates, count);
    memcpy(job->chosen + number * count, candidates.positions, count * sizeof *job->chosen);
}

static void select_lines(Context *context, void *env, int64_t task, int64_t worker) {
    (void)context, (void)worker;
    const Selection *job = env;
    int64_t first = task * job->lines_per_task;
    for (int64_t number = first; number < smaller(first + job->lines_per_task, job->lines); number++) {
        if (job->kind == FLOATS)
            job->from_end ? select_line(job, number, FLOATS, 1) : select_line(job, number, FLOATS, 0);
        else
            job->from_end ? select_line(job, number, DOUBLES, 1) : select_line(job, number, DOUBLES, 0);
    }
}

/* The first positions of each line's argsort, or the last ones from the end backwards. `sizes` are the kind, which is
 * a floating one, the number of lines, their length, how many to choose, and whether from the end. */
void pb_select(Context *context, const int64_t *sizes, const void *elements, uint64_t *chosen) {
    Selection job = {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], 1 + TASK_ELEMENTS / sizes[2], elements, chosen};
    pb_parallel(context, select_lines, &job, (job.lines + job.lines_per_task - 1) / job.lines_per_task);
}
