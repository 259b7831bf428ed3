/* A work-stealing pool with no barrier: a step is over when its tasks are.
 *
 * The caller deals each thread one range of tasks. A thread takes tasks from the front of its own
 * range, and then steals the back half of another's. So a worker that is asleep or descheduled
 * holds up nothing but the task that it is in.
 *
 * A range is one atomic word with no step number in it. None is needed: whatever a thread claims
 * belongs to the current step, which cannot end before the thread reports it done. So a thread
 * reads `job` only between a claim and its report, and the caller writes it only between steps.
 *
 * Two orderings carry all plain memory, on weakly ordered CPUs too. Filling a range releases and
 * claiming from it acquires, so a task sees `job` and all earlier steps. A report releases and the
 * caller's wait on `unfinished` acquires, so the caller sees what every task wrote. */
#include "pool.h"

#include <limits.h>
#include <stdalign.h>
#include <stdbool.h>
#include <stdlib.h>

#include "float_mode.h"
#include "system.h"

#define CACHE_LINE_PAIR 128 /* x86 fetches cache lines in pairs */

/* How long to spin before sleeping. */
#define BETWEEN_STEPS_NS 2000000 /* outlasts a step of one task, or the tail of an uneven one */
#define BETWEEN_RUNS_NS 200000   /* outlasts the caller's work between back-to-back runs */
#define FOR_STRAGGLER_NS 200000  /* after that, free the core: a preempted worker may need it */
#define BEFORE_YIELD_NS 20000
#define SPINS_PER_CLOCK_READ 64

#define CALLER_ASLEEP (UINT32_C(1) << 31) /* in `unfinished` */
#define WORKERS_ASLEEP UINT32_C(1)        /* in `state` */
#define STOPPING UINT32_C(2)              /* in `state` */
#define NO_FAILURE UINT64_MAX

/* The first task in the low half, and the end in the high half. */
typedef _Atomic uint64_t task_range;
_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "a range must change in one step on 32-bit CPUs too");

typedef struct {
    alignas(CACHE_LINE_PAIR) task_range dealt; /* filled only by the caller */
    task_range stolen;               /* filled only by this thread */

    alignas(CACHE_LINE_PAIR) packager_pool *pool;
    void *scratch;
    uint64_t last_step;
    int32_t last_task;
    int32_t index;
    packager_thread thread;
} worker;

struct packager_pool {
    void *allocation; /* that it is aligned within */
    void *common;     /* the caller's scratch */
    int32_t threads;
    int32_t started; /* workers[1] to workers[started] have a thread; workers[0] is the caller */

    alignas(CACHE_LINE_PAIR) struct {
        packager_kernel *kernel;
        void *const *arguments;
        uint64_t step; /* counts on across runs */
    } job;

    alignas(CACHE_LINE_PAIR) _Atomic uint32_t unfinished; /* tasks; the caller sleeps on it */
    _Atomic uint64_t failure;                   /* the task in the high half, its result below */
    _Atomic bool wants_merge;

    alignas(CACHE_LINE_PAIR) _Atomic uint32_t state; /* workers sleep on it */
    _Atomic bool in_run;

    worker workers[];
};

static void spin_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

static uint64_t range_of(uint32_t first, uint32_t end) { return (uint64_t)end << 32 | first; }
static uint32_t range_first(uint64_t range) { return (uint32_t)range; }
static uint32_t range_end(uint64_t range) { return (uint32_t)(range >> 32); }
static uint32_t range_size(uint64_t range) { return range_end(range) - range_first(range); }

static bool has_tasks(task_range *range) {
    return range_size(atomic_load_explicit(range, memory_order_relaxed)) > 0;
}

static bool take_front(task_range *range, uint32_t *task) {
    uint64_t seen = atomic_load_explicit(range, memory_order_relaxed);
    while (range_size(seen) > 0) {
        if (atomic_compare_exchange_weak_explicit(range, &seen, seen + 1, memory_order_acquire,
                                                  memory_order_relaxed)) {
            *task = range_first(seen);
            return true;
        }
    }
    return false;
}

/* Half, not one task: the thief then runs forwards too, and off the victim's cache line. */
static bool steal_back(worker *thief, task_range *range, uint32_t *task) {
    uint64_t seen = atomic_load_explicit(range, memory_order_relaxed);
    while (range_size(seen) > 0) {
        uint32_t middle = range_first(seen) + range_size(seen) / 2;
        if (atomic_compare_exchange_weak_explicit(range, &seen, range_of(range_first(seen), middle),
                                                  memory_order_acquire, memory_order_relaxed)) {
            atomic_store_explicit(&thief->stolen, range_of(middle + 1, range_end(seen)),
                                  memory_order_release);
            *task = middle;
            return true;
        }
    }
    return false;
}

static bool take_own(worker *self, uint32_t *task) {
    return take_front(&self->dealt, task) || take_front(&self->stolen, task);
}

/* Only once `self->stolen` is empty. */
static bool steal(worker *self, uint32_t *task) {
    packager_pool *pool = self->pool;
    for (int32_t index = self->index;;) {
        if (++index == pool->threads) index = 0;
        if (index == self->index) return false;
        worker *victim = &pool->workers[index];
        if (steal_back(self, &victim->dealt, task) || steal_back(self, &victim->stolen, task))
            return true;
    }
}

/* The lowest task wins, so that the message does not depend on the number of threads. */
static void record_failure(packager_pool *pool, uint32_t task, int32_t result) {
    uint64_t failure = (uint64_t)task << 32 | (uint32_t)result;
    uint64_t seen = atomic_load_explicit(&pool->failure, memory_order_relaxed);
    while (failure < seen && !atomic_compare_exchange_weak_explicit(&pool->failure, &seen, failure,
                                                                    memory_order_relaxed,
                                                                    memory_order_relaxed)) {
    }
}

/* Runs a claimed task and the rest of the thread's own, then reports them all at once.
 * Returns whether they were the step's last. */
static bool run_from(worker *self, uint32_t task) {
    packager_pool *pool = self->pool;
    packager_kernel *kernel = pool->job.kernel;
    void *const *arguments = pool->job.arguments;
    int32_t previous = self->last_step == pool->job.step ? self->last_task : -1;
    uint32_t done = 0;
    bool wants_merge = false;
    do {
        int32_t result = kernel(arguments, self->scratch, (int32_t)task, previous, pool->common);
        if (result == PACKAGER_MERGE) wants_merge = true, result = 0;
        previous = result ? -1 : (int32_t)task; /* a failed task leaves nothing to reuse */
        if (result) record_failure(pool, task, result);
        done++;
    } while (take_own(self, &task));
    self->last_step = pool->job.step;
    self->last_task = previous;

    if (wants_merge) atomic_store_explicit(&pool->wants_merge, true, memory_order_relaxed);
    uint32_t left = atomic_fetch_sub_explicit(&pool->unfinished, done, memory_order_release) - done;
    if (left == CALLER_ASLEEP) packager_wake(&pool->unfinished, 1);
    return (left & ~CALLER_ASLEEP) == 0;
}

static void work(worker *self) {
    uint32_t task;
    __builtin_prefetch(&self->pool->job);
    while (take_own(self, &task) || steal(self, &task))
        if (run_from(self, task)) return;
}

/* Returns false when the pool stops. */
static bool wait_for_tasks(worker *self) {
    packager_pool *pool = self->pool;
    for (int64_t start = 0;;) {
        for (int spin = 0; spin < SPINS_PER_CLOCK_READ; spin++) {
            if (has_tasks(&self->dealt)) return true;
            spin_pause();
        }
        int64_t now = packager_now_ns();
        if (start == 0) start = now;
        if (now - start < BEFORE_YIELD_NS) continue;
        if (atomic_load_explicit(&pool->state, memory_order_relaxed) & STOPPING) return false;
        bool in_run = atomic_load_explicit(&pool->in_run, memory_order_relaxed);
        if (now - start > (in_run ? BETWEEN_STEPS_NS : BETWEEN_RUNS_NS)) break;
        packager_yield(); /* the thread that we wait for may be queued on this core */
    }
    /* The caller changes `state` after it deals: either it sees this flag, or we see its tasks. */
    if (atomic_fetch_or_explicit(&pool->state, WORKERS_ASLEEP, memory_order_acq_rel) & STOPPING)
        return false;
    if (!has_tasks(&self->dealt)) packager_sleep_on(&pool->state, WORKERS_ASLEEP);
    return true;
}

static void worker_main(void *argument) {
    worker *self = argument;
    enter_default_float_mode();
    while (wait_for_tasks(self)) work(self);
}

static void wait_for_stragglers(packager_pool *pool) {
    for (int64_t start = 0;;) {
        for (int spin = 0; spin < SPINS_PER_CLOCK_READ; spin++) {
            if (atomic_load_explicit(&pool->unfinished, memory_order_acquire) == 0) return;
            spin_pause();
        }
        work(&pool->workers[0]); /* a range that was changing hands may have been missed */
        int64_t now = packager_now_ns();
        if (start == 0) start = now;
        if (now - start > FOR_STRAGGLER_NS) break;
    }
    atomic_fetch_or_explicit(&pool->unfinished, CALLER_ASLEEP, memory_order_relaxed);
    for (;;) {
        uint32_t left = atomic_load_explicit(&pool->unfinished, memory_order_acquire);
        if (left == CALLER_ASLEEP) return;
        packager_sleep_on(&pool->unfinished, left);
    }
}

int32_t packager_pool_run(packager_pool *pool, packager_kernel *kernel, void *const *arguments,
                          int32_t tasks) {
    pool->job.kernel = kernel;
    pool->job.arguments = arguments;
    pool->job.step++;
    atomic_store_explicit(&pool->in_run, true, memory_order_relaxed);
    atomic_store_explicit(&pool->failure, NO_FAILURE, memory_order_relaxed);
    atomic_store_explicit(&pool->wants_merge, false, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, (uint32_t)tasks, memory_order_relaxed);

    /* The caller starts first, so the longer ranges go to the front. */
    int32_t share = tasks / pool->threads, longer = tasks % pool->threads;
    for (int32_t index = 0, first = 0; first < tasks; index++) {
        int32_t end = first + share + (index < longer);
        atomic_store_explicit(&pool->workers[index].dealt, range_of((uint32_t)first, (uint32_t)end),
                              memory_order_release);
        first = end;
    }
    if (atomic_exchange_explicit(&pool->state, 0, memory_order_acq_rel) & WORKERS_ASLEEP)
        packager_wake(&pool->state, INT_MAX);

    work(&pool->workers[0]);
    wait_for_stragglers(pool);
    uint64_t failure = atomic_load_explicit(&pool->failure, memory_order_relaxed);
    if (failure != NO_FAILURE) return (int32_t)(uint32_t)failure;
    if (!atomic_load_explicit(&pool->wants_merge, memory_order_relaxed)) return 0;
    return kernel(arguments, pool->common, 0, PACKAGER_MERGE, pool->common);
}

void packager_pool_rest(packager_pool *pool) {
    atomic_store_explicit(&pool->in_run, false, memory_order_relaxed);
}

static int start_workers(packager_pool *pool) {
    for (; pool->started + 1 < pool->threads; pool->started++) {
        worker *next = &pool->workers[pool->started + 1];
        next->thread = (packager_thread){.main = worker_main, .argument = next};
        int error = packager_start_thread(&next->thread);
        if (error) return error;
    }
    return 0;
}

int packager_pool_create(int32_t threads, char *scratch, size_t scratch_stride,
                         packager_pool **created) {
    size_t bytes = sizeof(packager_pool) + (size_t)threads * sizeof(worker);
    char *allocation = calloc(1, bytes + CACHE_LINE_PAIR);
    if (!allocation) return PACKAGER_NO_MEMORY;
    packager_pool *pool = (packager_pool *)(allocation + -(uintptr_t)allocation % CACHE_LINE_PAIR);
    pool->allocation = allocation;
    pool->common = scratch;
    pool->threads = threads;
    for (int32_t index = 0; index < threads; index++) {
        pool->workers[index].pool = pool;
        pool->workers[index].index = index;
        pool->workers[index].scratch = scratch + (size_t)index * scratch_stride;
    }
    int error = start_workers(pool);
    if (error)
        packager_pool_destroy(pool);
    else
        *created = pool;
    return error;
}

void packager_pool_destroy(packager_pool *pool) {
    atomic_fetch_or_explicit(&pool->state, STOPPING, memory_order_relaxed);
    packager_wake(&pool->state, INT_MAX);
    for (int32_t index = 1; index <= pool->started; index++)
        packager_join_thread(&pool->workers[index].thread);
    free(pool->allocation);
}

void packager_pool_abandon(packager_pool *pool) { free(pool->allocation); }
