/* The threads that share a step's tasks. One thread at a time may call into a pool. */
#ifndef PACKAGER_POOL_H
#define PACKAGER_POOL_H

#include <stdbool.h>

#include "runtime.h"

typedef struct packager_pool packager_pool;

/* `threads` counts the caller, and is at least 2. Thread i gets `scratch + i * scratch_stride`.
 * Returns 0 or the system's error. */
int packager_pool_create(int32_t threads, char *scratch, size_t scratch_stride,
                         packager_pool **created);

/* Runs every task once, and then their merge if one asks for it. Returns 0, or the result of the
 * lowest task that failed. */
int32_t packager_pool_run(packager_pool *pool, packager_kernel *kernel, void *const *arguments,
                          int32_t tasks);

/* The same with no other thread. */
static inline int32_t packager_run_in_turn(packager_kernel *kernel, void *const *arguments,
                                           void *scratch, int32_t tasks) {
    bool wants_merge = false;
    for (int32_t task = 0; task < tasks; task++) {
        int32_t result = kernel(arguments, scratch, task, task - 1, scratch);
        if (result == PACKAGER_MERGE)
            wants_merge = true;
        else if (result)
            return result;
    }
    return wants_merge ? kernel(arguments, scratch, 0, PACKAGER_MERGE, scratch) : 0;
}

/* A pool, or NULL, with packager_pool_run: for code that a CUDA library links without pool.c. */
typedef struct {
    packager_pool *pool;
    int32_t (*run)(packager_pool *, packager_kernel *, void *const *, int32_t);
} packager_executor;

#define ON_THIS_THREAD ((packager_executor){NULL, NULL})

/* Says that no step is about to follow, so that workers go to sleep sooner. */
void packager_pool_rest(packager_pool *pool);

void packager_pool_destroy(packager_pool *pool);

/* For a forked child, which has the pool's memory but not its threads. */
void packager_pool_abandon(packager_pool *pool);

#endif
