/* A model's handle: open, run and close. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu.h"
#include "float_mode.h"
#include "handle.h"
#include "mapping.h"
#include "overlap.h"
#include "params.h"
#include "pool.h"
#include "runtime.h"
#include "sizes.h"
#include "state.h"
#include "system.h"
#include "tensors.h"

#define SMALL_PAGE 4096

struct packager_model {
    const packager_program *best;
    const packager_program *program; /* what runs: `best`, or one of its fallbacks */
    const packager_program *bound;   /* which of its shapes `arguments` are for */
    packager_sized sized;            /* and at which sizes, if that one has ranges */
    packager_mapping params;
    packager_mapping memory; /* each thread's scratch, the caller's first, then the arena */
    char *arena;
    packager_carried state;
    packager_mapping state_memory;
    packager_pool *pool;     /* NULL with one thread */
    packager_extent *extents;
    uint64_t seed[2]; /* as Region.SEED in plan/plan.py */
    int32_t threads;
    uint32_t opener;
    _Atomic uint32_t lock;
    void *arguments[]; /* one for each of that shape's addresses */
};

/* Lists them in `names`. */
static bool lacks_features(const packager_program *program, char *names, size_t size) {
    size_t length = 0;
    for (size_t i = 0; i < program->n_features && length < size; i++)
        if (!packager_cpu_has(program->features[i]))
            length += (size_t)snprintf(names + length, size - length, "%s%s", length ? ", " : "",
                                       program->features[i]);
    return length > 0;
}

/* The first that this CPU can run. No code but the runtime's has run before this. */
static const packager_program *choose_program(const packager_program *program) {
    char missing[256];
    for (; lacks_features(program, missing, sizeof missing); program = program->fallback) {
        if (program->fallback) continue;
        packager_fail("this CPU lacks %s, which a model built for %s needs\n"
                      "  build it again with a --target that this CPU supports",
                      missing, program->target);
        return NULL;
    }
    return program;
}

static int32_t default_threads(void) {
    int32_t cores = packager_usable_cores();
    return cores < MAX_THREADS ? cores : MAX_THREADS;
}

static uint64_t whole_pages(uint64_t bytes) {
    return (bytes + SMALL_PAGE - 1) / SMALL_PAGE * SMALL_PAGE;
}

/* Huge pages make a cache quicker to read, but the first token then makes all of it resident. */
static int map_state(packager_model *model) {
    size_t bytes = model->program->state_bytes;
    if (model->program->n_states == 0) return 0;
    int error = bytes <= model->program->params_bytes
                    ? packager_map(&model->state_memory, bytes, NULL)
                    : packager_map_sparse(&model->state_memory, bytes);
    if (!error) return 0;
    return packager_fail("cannot allocate %zu bytes for the state\n"
                         "  raise the process's memory limit, or build for a shorter state",
                         bytes);
}

static int acquire_memory_and_threads(packager_model *model) {
    const packager_needs most = largest_needs(model->program);
    model->extents = packager_allocate_extents(model->program);
    if (!model->extents) return packager_fail(NO_HOST_MEMORY);
    if (packager_sized_allocate(&model->sized, model->program)) return 1;
    if (packager_state_allocate(&model->state, model->program) || map_state(model)) return 1;

    /* Whole pages, because hardware prefetch would pull in a neighbour's lines within one. */
    uint64_t scratch = whole_pages(most.scratch_bytes);
    uint64_t all_scratch = scratch * (uint64_t)model->threads;
    uint64_t bytes = all_scratch + whole_pages(most.arena_bytes);
    if ((size_t)bytes != bytes || packager_map_sparse(&model->memory, (size_t)bytes))
        return packager_fail("cannot allocate %" PRIu64 " bytes of working memory\n"
                             "  raise the process's memory limit, or build for smaller inputs",
                             bytes);
    model->arena = model->memory.data + all_scratch;

    if (model->threads == 1) return 0;
    int error =
        packager_pool_create(model->threads, model->memory.data, (size_t)scratch, &model->pool);
    if (!error) return 0;
    return packager_fail("cannot start %" PRId32 " threads: %s\n  ask for fewer", model->threads,
                         packager_explain(error).text);
}

static int map_params(packager_model *model, packager_params params, uint64_t flags) {
    const packager_executor executor = {model->pool, packager_pool_run};
    int status = packager_map_params(model->program, params, flags, executor, &model->params);
    if (model->pool) packager_pool_rest(model->pool);
    return status;
}

int packager_open(const packager_program *best, packager_params params,
                  const packager_options *options, packager_model **opened) {
    static const packager_options defaults;
    *opened = NULL;
    if (!options) options = &defaults;
    if (check_options(best, options)) return 1;
    const packager_program *program = choose_program(best);
    if (!program) return 1;

    size_t n_addresses = largest_needs(program).n_addresses;
    packager_model *model = calloc(1, sizeof *model + n_addresses * sizeof(void *));
    if (!model) return packager_fail(NO_HOST_MEMORY);
    model->best = best;
    model->program = program;
    model->threads = options->threads ? options->threads : default_threads();
    model->opener = packager_process();
    if (acquire_memory_and_threads(model) || map_params(model, params, options->flags)) {
        packager_close(model);
        return 1;
    }
    *opened = model;
    return 0;
}

/* With no branch, since a decoder binds thousands for each token. `bind_tensors` must follow. */
static void bind_own_memory(packager_model *model, const packager_program *program, size_t first,
                            size_t end) {
    const uintptr_t starts[PACKAGER_REGIONS] = {
        [PACKAGER_ARENA] = (uintptr_t)model->arena,
        [PACKAGER_PARAMS] = (uintptr_t)model->params.data + PACKAGER_PAYLOAD_OFFSET,
        [PACKAGER_SIZES] = (uintptr_t)model->sized.sizes,
        [PACKAGER_SEED] = (uintptr_t)model->seed,
    };
    const packager_address *addresses = program->addresses;
    for (size_t i = first; i < end; i++)
        model->arguments[i] = (void *)(starts[addresses[i].region] + addresses[i].offset);
}

/* A short run uses only the front of the arena, and a little of a scratch that is sized for the
 * longest. Huge pages would make both resident. */
static void choose_pages(packager_model *model, const packager_program *shape) {
    size_t used = shape->ranges ? model->sized.arena_end : shape->arena_bytes;
    if (!shape->ranges || used >= WORTH_A_HUGE_PAGE)
        packager_make_dense(&model->memory, (size_t)(model->arena - model->memory.data) + used);
}

static void bind_shape(packager_model *model, const packager_program *shape,
                       const packager_sizes *sizes, packager_steps steps) {
    model->bound = NULL; /* for a child that another thread forks meanwhile */
    atomic_signal_fence(memory_order_seq_cst);
    const packager_program *program = packager_resize(&model->sized, shape, sizes, steps);
    choose_pages(model, shape);
    bind_own_memory(model, program, 0, program->n_addresses);
    atomic_signal_fence(memory_order_seq_cst);
    model->bound = shape;
}

static const packager_program *running(const packager_model *model) {
    return model->bound->ranges ? &model->sized.program : model->bound;
}

static void bind_tensors(packager_model *model, const packager_tensor *inputs,
                         const packager_tensor *outputs, size_t first, size_t end) {
    const packager_program *program = running(model);
    for (size_t i = first; i < end; i++) {
        const packager_address *address = &program->addresses[i];
        if (address->region == PACKAGER_STATE || address->region == PACKAGER_NEXT_STATE)
            model->arguments[i] =
                model->state_memory.data + packager_state_offset(&model->state, program, address);
        if (address->region != PACKAGER_INPUT && address->region != PACKAGER_OUTPUT) continue;
        char *data = (address->region == PACKAGER_INPUT ? inputs : outputs)[address->index].data;
        model->arguments[i] = data ? data + address->offset : NULL;
    }
}

static packager_version choose_version(const packager_model *model, const packager_step *step) {
    const packager_program *program = running(model);
    for (uint32_t i = step->first_version; i < step->first_version + step->n_versions; i++) {
        packager_version version = program->versions[i];
        if (program->ranges && program->ranges->version_tasks[i])
            version.tasks = (int32_t)model->sized.values[program->ranges->version_tasks[i]];
        if (version.tasks > 0 && model->threads >= version.min_threads) return version;
    }
    return (packager_version){step->kernel, step->tasks, 1};
}

static int run_step(packager_model *model, packager_pool *pool, const packager_step *step) {
    void *const *arguments = model->arguments + step->first_argument;
    const packager_version chosen = choose_version(model, step);
    int32_t result =
        pool && chosen.tasks > 1
            ? packager_pool_run(pool, chosen.kernel, arguments, chosen.tasks)
            : packager_run_in_turn(chosen.kernel, arguments, model->memory.data, chosen.tasks);
    return report_step(running(model), step, result);
}

/* A step that may be skipped, measure a size, or end a loop. `*next` is the one after it. */
static int run_controlled_step(packager_model *model, packager_pool *pool, size_t step,
                               const packager_tensor *inputs, const packager_tensor *outputs,
                               size_t *next) {
    const packager_program *program = running(model);
    const packager_control *control = &program->ranges->controls[step];
    const bool runs = !control->guard || model->sized.values[control->guard];
    if (runs) {
        size_t first = program->steps[step].first_argument, end = arguments_end(program, step);
        packager_resize_step(&model->sized, model->bound, step);
        bind_own_memory(model, program, first, end);
        bind_tensors(model, inputs, outputs, first, end);
        if (run_step(model, pool, &program->steps[step])) return 1;
        if (control->back_to) *next = control->back_to;
    }
    return control->measures && packager_measure(&model->sized, control->measures - 1, runs);
}

static int run_checked(packager_model *model, packager_pool *pool, const packager_program *shape,
                       const packager_sizes *sizes, const packager_tensor *inputs,
                       const packager_tensor *outputs, packager_steps steps,
                       packager_report report) {
    float_mode callers_mode = enter_default_float_mode();
    if (model->bound != shape || !packager_is_sized(&model->sized, shape, sizes, steps))
        bind_shape(model, shape, sizes, steps);
    for (size_t i = 0; i < shape->n_states; i++) {
        size_t bytes = packager_state_blank_bytes(&model->state, &shape->states[i], sizes);
        if (bytes > 0) memset(model->state_memory.data + shape->states[i].offset, 0, bytes);
    }
    const packager_program *program = running(model);
    const bool has_control = program->ranges && program->ranges->controls;
    if (!has_control) bind_tensors(model, inputs, outputs, 0, program->n_addresses);
    int status = packager_check_overlap(program, inputs, outputs, model->extents) ||
                 packager_check_not_overwritten(program, &model->params);
    double *seconds = report.seconds;
    if (seconds) memset(seconds, 0, program->n_steps * sizeof *seconds);
    for (size_t next = steps.first; next < steps.end && next < program->n_steps && status == 0;) {
        const size_t i = next++;
        int64_t start = seconds ? packager_now_ns() : 0;
        status = has_control ? run_controlled_step(model, pool, i, inputs, outputs, &next)
                             : run_step(model, pool, &program->steps[i]);
        if (seconds) seconds[i] += (double)(packager_now_ns() - start) * 1e-9;
    }
    status = status || packager_check_not_overwritten(program, &model->params);
    if (status == 0 && IS_WHOLE_RUN(steps)) {
        packager_tell_shapes(shape, model->sized.sizes, report.shapes);
        packager_state_advance(&model->state, shape, sizes, model->sized.sizes);
        model->seed[1]++;
    }
    /* A decoder's next token follows as soon as its caller has picked one. */
    if (pool && !(shape->ranges && shape->ranges->growing)) packager_pool_rest(pool);
    restore_float_mode(callers_mode);
    return status;
}

int packager_run_steps(const packager_program *best, packager_model *model,
                       const packager_tensor *inputs, size_t n_inputs,
                       const packager_tensor *outputs, size_t n_outputs, packager_steps steps,
                       packager_report report) {
    if (check_handle(model ? model->best : NULL, best)) return 1;
    uint32_t process = packager_process();
    packager_pool *pool = process == model->opener ? model->pool : NULL;
    lock_model(&model->lock, process); /* first, since the sizes depend on the state */
    const packager_held held = packager_state_held(&model->state);
    packager_sizes sizes;
    const packager_program *shape =
        packager_check_tensors(model->program, &held, inputs, n_inputs, outputs, n_outputs, &sizes);
    int status = !shape || run_checked(model, pool, shape, &sizes, inputs, outputs, steps, report);
    unlock_model(&model->lock);
    return status;
}

packager_carried *packager_take_handle(const packager_program **program, packager_model *model) {
    if (check_handle(model ? model->best : NULL, *program)) return NULL;
    lock_model(&model->lock, packager_process());
    *program = model->program;
    return &model->state;
}

int packager_release_handle(packager_model *model, int status) {
    unlock_model(&model->lock);
    return status;
}

int packager_seed(const packager_program *best, packager_model *model, uint64_t seed) {
    if (!packager_take_handle(&best, model)) return 1;
    model->seed[0] = seed;
    model->seed[1] = 0;
    return packager_release_handle(model, 0);
}

int packager_read_arena(const packager_model *model, size_t offset, size_t bytes, void *copy) {
    if (check_in_arena(model->program, offset, bytes)) return 1;
    if (bytes > 0) memcpy(copy, model->arena + offset, bytes);
    return 0;
}

void packager_close(packager_model *model) {
    if (!model) return;
    if (model->pool && packager_process() == model->opener)
        packager_pool_destroy(model->pool);
    else if (model->pool)
        packager_pool_abandon(model->pool);
    packager_unmap(&model->memory);
    packager_unmap(&model->params);
    packager_unmap(&model->state_memory);
    packager_state_free(&model->state);
    packager_sized_free(&model->sized);
    free(model->extents);
    free(model);
}

int32_t packager_threads(const packager_model *model) {
    return packager_process() == model->opener ? model->threads : 1;
}

int32_t packager_variant(const packager_model *model) {
    int32_t index = 0;
    for (const packager_program *each = model->best; each != model->program; each = each->fallback)
        index++;
    return index;
}
