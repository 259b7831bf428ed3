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

/* The index of one of the values that `work_out` writes. 0 leaves a table's number as it is. */
typedef uint32_t packager_value;

/* As ArenaBlock in plan/plan.py. An arena address is relative to the block at its index. */
typedef struct {
    size_t offset;
    packager_value bytes;
    uint32_t first_step, last_step;
} packager_block;

typedef struct packager_ranges {
    const packager_dimension *dimensions;
    const packager_pattern *patterns;
    size_t n_dimensions;
    const packager_requirement *requirements;
    size_t n_requirements;
    const packager_formula *const *axes; /* for each input, then each output; NULL if it is fixed */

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
