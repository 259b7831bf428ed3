/* What a program with ranged dimensions adds to its tables. Those hold its largest shapes. */
#ifndef PACKAGER_RANGES_H
#define PACKAGER_RANGES_H

#include <stdbool.h>

#include "runtime.h"

#define PACKAGER_MAX_DIMENSIONS 64 /* as in ir/limits.py */

/* A run's size of each of its program's dimensions. */
typedef struct {
    int64_t of[PACKAGER_MAX_DIMENSIONS];
} packager_sizes;

/* A dimension takes the sizes that leave one of these remainders, which rise. */
typedef struct {
    int64_t period;
    const int64_t *remainders;
    size_t n_remainders;
} packager_pattern;

typedef struct {
    int64_t (*at)(const int64_t *sizes); /* NULL for an axis that is fixed */
    uint64_t dimensions;                 /* a bit for each that it reads */
    const char *text;
} packager_formula;

typedef struct {
    packager_formula gap; /* 0 or more; its text says what is wrong otherwise */
    bool is_equality;     /* exactly 0 */
} packager_requirement;

static inline bool requirement_holds(const packager_requirement *requirement, const int64_t *sizes) {
    int64_t gap = requirement->gap.at(sizes);
    return requirement->is_equality ? gap == 0 : gap >= 0;
}

/* As StateBuffer in plan/plan.py. A program with no ranges may have these too. */
typedef struct packager_state {
    packager_tensor_info info;    /* of its input, at its capacity; `bytes` are those of a copy */
    const packager_formula *axes; /* NULL if its shape is fixed */
    size_t first_axis;            /* in a packager_held's shapes */
    int32_t axis;                 /* that grows, or -1 */
    int64_t (*length)(const int64_t *sizes); /* along that, after the run */
    bool is_measured;                        /* then the run checks its room later */
    size_t offset;
    bool is_appended;
} packager_state;

/* What a run's checks need of a handle's state. */
typedef struct {
    const int64_t *shapes; /* NULL if no run has succeeded since a reset */
} packager_held;

static inline int64_t held_length(const packager_held *held, const packager_state *state) {
    return held->shapes && state->axis >= 0 ? held->shapes[state->first_axis + (size_t)state->axis]
                                            : 0;
}

/* Of its input. */
static inline int64_t state_extent(const packager_state *state, int32_t axis,
                                   const packager_sizes *sizes) {
    return state->axes && state->axes[axis].at ? state->axes[axis].at(sizes->of)
                                               : state->info.shape[axis];
}

/* The index of one of the values that `work_out` writes. 0 leaves a table's number as it is. */
typedef uint32_t packager_value;

/* As ArenaBlock in plan/plan.py. An arena address is relative to the block at its index. */
typedef struct {
    size_t offset;
    packager_value bytes;
    uint32_t first_step, last_step;
} packager_block;

/* A size that a kernel writes. These follow the dimensions in a run's list of sizes. */
typedef struct {
    int64_t low, high;
    const char *node, *subject;
    const char *flagged; /* its tensor as a shell takes it, if --max-size can raise `high` */
    const packager_requirement *requirements; /* that read it, and none that is measured later */
    size_t n_requirements;
    void (*work_out)(const int64_t *sizes, int64_t *values); /* likewise */
} packager_measurement;

/* As Control in plan/plan.py. Each is 0 for none. */
typedef struct {
    packager_value guard;
    uint32_t measures; /* counted from 1 */
    uint32_t back_to;
} packager_control;

typedef struct packager_ranges {
    const packager_dimension *dimensions;
    const packager_pattern *patterns;
    size_t n_dimensions;
    uint64_t growing; /* a bit for each that is a state's length */
    const packager_requirement *requirements;
    size_t n_requirements;
    const packager_formula *const *axes; /* for each input, then each output; NULL if it is fixed */
    /* For each output. In `axes`, one that depends on the data is fixed at its bound. */
    const packager_formula *const *true_axes;

    const packager_measurement *measurements;
    size_t n_measurements;
    const packager_control *controls; /* for each step; NULL if all just run in turn */

    void (*work_out)(const int64_t *sizes, int64_t *values);
    size_t n_values;
    const packager_value *tasks;   /* for each step */
    const packager_value *version_tasks;
    const packager_value *offsets; /* for each address */
    const packager_value *grids;   /* the blocks of each of a GPU's launches; never 0 */
    const packager_block *blocks;
    size_t n_blocks;
} packager_ranges;

/* For the generated formulas. They round as Python does, and a divisor below 1 counts as 1. */
static inline int64_t packager_quotient(int64_t a, int64_t b) {
    return b <= 1 ? a : a < 0 ? ~(~a / b) : a / b;
}

static inline int64_t packager_remainder(int64_t a, int64_t b) {
    return b <= 1 ? 0 : a - packager_quotient(a, b) * b;
}

static inline int64_t packager_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t packager_max(int64_t a, int64_t b) { return a > b ? a : b; }

#endif
