/* Drives the runtime from several threads with plain loads and stores, so that a sanitizer sees
 * any ordering that the pool or the handle's lock fails to give. Usage: pool_stress PARAMS */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "runtime.h"

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, packager_last_error()); \
            exit(1); \
        } \
    } while (0)

enum { CELLS = 512, STEPS = 40, RUNS = 60, CALLERS = 3 };

static void nap(long microseconds) { nanosleep(&(struct timespec){0, microseconds * 1000}, NULL); }

/* Adds one to each cell of the last step and mirrors them, so cells pass between threads.
 * Arguments: source, destination, and an offset into the arena that stands for the task count.
 * An odd number of tasks leave their cells to a merge. */
static int32_t mirror(void *const *arguments, void *scratch, int32_t task, int32_t previous,
                      void *common) {
    const int32_t *from = arguments[0];
    int32_t *last = scratch, *unmerged = (int32_t *)common + 1;
    int32_t tasks = (int32_t)((char *)arguments[2] - (char *)arguments[3]);
    if (previous == PACKAGER_MERGE) {
        CHECK(tasks % 2 == 1);
        memcpy(arguments[1], unmerged, 4 * CELLS);
        return 0;
    }
    int32_t *to = tasks % 2 ? unmerged : arguments[1];
    CHECK(previous == -1 || previous == *last);
    *last = task;
    for (int32_t cell = task; cell < CELLS; cell += tasks) to[cell] = from[CELLS - 1 - cell] + 1;
    if (from[0] % 97 == 0 && task == tasks - 1) nap(3000); /* everyone else falls asleep */
    return tasks % 2 && task == tasks / 2 ? PACKAGER_MERGE : 0;
}

static const int64_t shape[] = {CELLS};
static const packager_tensor_info info = {"cells", PACKAGER_INT32, 1, shape, 4 * CELLS};
static packager_step steps[STEPS];
static packager_address addresses[STEPS][4];
static const packager_program program = {
    .bundle_id = "0123456789abcdef0123456789abcdef",
    .inputs = &info,
    .n_inputs = 1,
    .outputs = &info,
    .n_outputs = 1,
    .steps = steps,
    .n_steps = STEPS,
    .addresses = addresses[0],
    .n_addresses = 4 * STEPS,
    .arena_bytes = 2 * 4 * CELLS,
    .scratch_bytes = 4 + 4 * CELLS,
};

static void *call_repeatedly(void *model) {
    int32_t x[CELLS], y[CELLS];
    packager_tensor input = {x, PACKAGER_INT32, 1, shape, 0}, output = input;
    output.data = y;
    for (int run = 0; run < RUNS; run++) {
        for (int cell = 0; cell < CELLS; cell++) x[cell] = run * 1000 + cell;
        CHECK(packager_run(&program, model, &input, 1, &output, 1, NULL) == 0);
        for (int cell = 0; cell < CELLS; cell++) CHECK(y[cell] == x[cell] + STEPS);
        if (run % 16 == 0) nap(1000);
    }
    return NULL;
}

static void *open_and_call(void *params) {
    packager_model *model;
    packager_options options = {.threads = 2, .flags = PACKAGER_CHECK_PARAMS};
    CHECK(packager_open(&program, (packager_params){.path = ""}, &options, &model) != 0);
    CHECK(packager_open(&program, (packager_params){.path = params}, &options, &model) == 0);
    call_repeatedly(model);
    packager_close(model);
    return NULL;
}

static void on_several_threads(void *(*function)(void *), void *argument) {
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        CHECK(pthread_create(&callers[i], NULL, function, argument) == 0);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    static const int32_t task_counts[] = {2, 1, 3, CELLS, 7, 2, 2, 64, 5};
    for (uint32_t i = 0; i < STEPS; i++) {
        int32_t tasks = task_counts[i % (sizeof task_counts / sizeof *task_counts)];
        steps[i] = (packager_step){.kernel = mirror, .tasks = tasks, .first_argument = 4 * i};
        addresses[i][0].offset = i % 2 * 4 * CELLS;
        addresses[i][1].offset = (i + 1) % 2 * 4 * CELLS;
        addresses[i][2].offset = (size_t)tasks;
    }
    addresses[0][0] = (packager_address){.region = PACKAGER_INPUT};
    addresses[STEPS - 1][1] = (packager_address){.region = PACKAGER_OUTPUT};

    for (int32_t threads = 0; threads <= 5; threads++) {
        packager_model *model;
        packager_options options = {.threads = threads};
        CHECK(packager_open(&program, (packager_params){.path = argv[1]}, &options, &model) == 0);
        call_repeatedly(model);
        on_several_threads(call_repeatedly, model);
        packager_close(model);
    }
    on_several_threads(open_and_call, argv[1]);
    puts("done");
    return 0;
}
