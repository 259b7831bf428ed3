/* Runs and times one kernel on the runtime's own thread pool. */
#include <string.h>

#include "cpu.h"
#include "pool.h"
#include "system.h"

#define EXPORTED __attribute__((visibility("default")))
#define LINE 64

/* Memory to bring into the caches. Each thread takes an equal, contiguous share. */
typedef struct {
    char *data;
    size_t bytes;
    int32_t is_written;
} span;

typedef struct {
    const span *spans;
    int32_t count;
} touch_job;

static packager_pool *pool; /* NULL with one thread */
static int32_t threads;
static char *scratch;

EXPORTED int32_t harness_cores(void) { return packager_usable_cores(); }

/* These two are for a tuner in another process. */
EXPORTED int32_t harness_has(const char *feature) { return packager_cpu_has(feature); }

EXPORTED void harness_copy(char *to, const char *from, size_t bytes) { memcpy(to, from, bytes); }

/* Returns 0 or an errno value. */
EXPORTED int harness_start(int32_t count, char *memory, size_t scratch_stride) {
    if (pool) packager_pool_destroy(pool);
    pool = NULL;
    threads = count;
    scratch = memory;
    return count > 1 ? packager_pool_create(count, memory, scratch_stride, &pool) : 0;
}

EXPORTED void harness_rest(void) {
    if (pool) packager_pool_rest(pool);
}

/* As a model runs a step. */
EXPORTED int32_t harness_run(packager_kernel *kernel, void *const *arguments, int32_t tasks) {
    if (pool && tasks > 1) return packager_pool_run(pool, kernel, arguments, tasks);
    return packager_run_in_turn(kernel, arguments, scratch, tasks);
}

static int32_t touch_share(void *const *arguments, void *unused, int32_t task, int32_t previous,
                           void *common) {
    (void)unused, (void)previous, (void)common;
    const touch_job *job = arguments[0];
    for (const span *each = job->spans; each < job->spans + job->count; each++) {
        size_t lines = (each->bytes + LINE - 1) / LINE;
        volatile char *at = each->data + lines * (size_t)task / (size_t)threads * LINE;
        volatile char *end = each->data + lines * (size_t)(task + 1) / (size_t)threads * LINE;
        if (each->is_written)
            for (; at < end; at += LINE) *at = *at;
        else
            for (; at < end; at += LINE) (void)*at;
    }
    return 0;
}

EXPORTED void harness_touch(const span *spans, int32_t count) {
    touch_job job = {spans, count};
    void *argument = &job;
    harness_run(touch_share, &argument, threads);
}

/* Touching the spans stands for the step before, and leaves the workers spinning as it would. */
EXPORTED double harness_time(packager_kernel *kernel, void *const *arguments, int32_t tasks,
                             const span *spans, int32_t count) {
    harness_touch(spans, count);
    int64_t start = packager_now_ns();
    harness_run(kernel, arguments, tasks);
    int64_t elapsed = packager_now_ns() - start;
    return (double)(elapsed > 0 ? elapsed : 1) * 1e-9;
}
