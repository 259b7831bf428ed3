/* Kernels for hand-made plans, which test the runtime without the compiler. */
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define KERNEL(name) \
    int32_t name(void *const *arguments, void *scratch, int32_t task, int32_t previous, void *common)

/* arguments[2][task] = arguments[0][task] + arguments[1][task] */
KERNEL(add) {
    const float *a = arguments[0], *b = arguments[1];
    ((float *)arguments[2])[task] = a[task] + b[task];
    return 0;
}

/* One byte a task. */
KERNEL(copy) {
    ((char *)arguments[1])[task] = ((const char *)arguments[0])[task];
    return 0;
}

/* Needs memcpy, memset and libm. arguments[0] is {dividend, divisor, bytes}. */
KERNEL(use_libc) {
    const float *x = arguments[0];
    memset(scratch, 0, (size_t)x[2]);
    *(float *)scratch = floorf(fmodf(x[0], x[1]));
    memcpy(arguments[1], scratch, (size_t)x[2]);
    return 0;
}

/* Returns the status that its input holds for the task. */
KERNEL(fail) { return ((const int32_t *)arguments[0])[task]; }

/* Sleeps for the microseconds that arguments[0] holds for the task, and records in row `task` of
 * arguments[1]: calls, thread id, previous, the task that scratch says ran last, its address. */
KERNEL(record) {
    int32_t microseconds = ((const int32_t *)arguments[0])[task];
    int64_t *row = (int64_t *)arguments[1] + 5 * (int64_t)task;
    __atomic_fetch_add(&row[0], 1, __ATOMIC_SEQ_CST);
    if (microseconds) nanosleep(&(struct timespec){0, microseconds * 1000L}, NULL);
    row[1] = syscall(SYS_gettid);
    row[2] = previous;
    row[3] = *(int32_t *)scratch;
    row[4] = (int64_t)(uintptr_t)scratch;
    *(int32_t *)scratch = task;
    return 0;
}

/* Sets arguments[1][0], waits up to 20 s for someone to set arguments[0][0], and copies that
 * to arguments[1][1]. So a test decides how long a run lasts. */
KERNEL(wait_for_gate) {
    const volatile int32_t *gate = arguments[0];
    volatile int32_t *progress = arguments[1];
    progress[0] = 1;
    for (int waited = 0; !*gate && waited < 20000; waited++)
        nanosleep(&(struct timespec){0, 1000000}, NULL);
    progress[1] = *gate;
    return 0;
}

/* Writes the addresses of its first two arguments to the third. */
KERNEL(locate) {
    uint64_t *addresses = arguments[2];
    addresses[0] = (uintptr_t)arguments[0];
    addresses[1] = (uintptr_t)arguments[1];
    return 0;
}
