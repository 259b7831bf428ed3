/* What a model's generated C file gives to the runtime, and what it calls in it. */
#ifndef PACKAGER_RUNTIME_H
#define PACKAGER_RUNTIME_H

#include "types.h"

/* As Step in plan/plan.py describes it. */
typedef int32_t packager_kernel(void *const *arguments, void *scratch, int32_t task,
                                int32_t previous, void *common);

#define PACKAGER_MERGE (-2) /* as a kernel's result, and then as its `previous` */

typedef enum {
    PACKAGER_ARENA, PACKAGER_PARAMS, PACKAGER_INPUT, PACKAGER_OUTPUT, PACKAGER_SIZES,
    PACKAGER_STATE, PACKAGER_NEXT_STATE, PACKAGER_SEED, PACKAGER_REGIONS
} packager_region;

typedef struct {
    packager_region region;
    uint32_t index; /* which input, output or state; with ranges, also which arena block */
    size_t offset;
} packager_address;

/* A step runs the first of its versions that has tasks and enough threads, or else its own kernel. */
typedef struct {
    packager_kernel *kernel;
    int32_t tasks;
    int32_t min_threads;
} packager_version;

typedef struct {
    packager_kernel *kernel; /* NULL on a GPU, where the program lists launches */
    int32_t tasks;
    uint32_t first_argument; /* in the program's addresses */
    uint32_t first_failure;  /* in the program's failures */
    uint32_t n_failures;
    uint32_t first_version; /* in the program's versions */
    uint32_t n_versions;
} packager_step;

typedef struct packager_program {
    const struct packager_program *fallback; /* the same model, for CPUs that lack a feature */
    const struct packager_program *next_shape; /* for the same CPU, and other input shapes */
    const char *name;
    const char *bundle_id;
    const char *target;
    const char *const *features;
    size_t n_features;
    const packager_tensor_info *inputs;
    size_t n_inputs;
    const packager_tensor_info *outputs;
    size_t n_outputs;
    const packager_step *steps;
    size_t n_steps;
    const packager_version *versions;
    const packager_address *addresses;
    size_t n_addresses;
    const char *const *failures;
    size_t arena_bytes;
    size_t scratch_bytes; /* for each thread, or for the GPU */
    size_t params_bytes;
    const char *embedded_params; /* all of params.bin, with --embed-params; otherwise NULL */
    const struct packager_state *states; /* at the same places in each of a model's programs */
    size_t n_states;
    size_t state_bytes;
    const struct packager_gpu_program *gpu; /* NULL on the CPU */
    const struct packager_ranges *ranges;   /* NULL if its shapes are fixed */
} packager_program;

#define FOR_EACH_SHAPE(each, first) \
    for (const packager_program *each = (first); each; each = each->next_shape)

typedef struct packager_model packager_model;

/* The file at `path`, or its content in the app's memory. With neither, the embedded params, or
 * else the file beside the library. */
typedef struct {
    const char *path;
    const void *data;
    size_t bytes;
} packager_params;

/* Opens `best`, or the first of its fallbacks that this CPU can run. `*model` is NULL after a
 * failure. */
int packager_open(const packager_program *best, packager_params params,
                  const packager_options *options, packager_model **model);

typedef struct {
    size_t first, end;
} packager_steps;

#define ALL_STEPS ((packager_steps){0, SIZE_MAX})
#define IS_WHOLE_RUN(steps) ((steps).end == SIZE_MAX)

/* What a run of ALL_STEPS writes besides its outputs. Either may be NULL. */
typedef struct {
    double *seconds;        /* of each step */
    int64_t *const *shapes; /* as NAME_run_with_shapes has them */
} packager_report;

/* Runs these steps of the shape that fits the inputs, on what earlier calls left in the arena.
 * Only ALL_STEPS moves the state on. */
int packager_run_steps(const packager_program *best, packager_model *model,
                       const packager_tensor *inputs, size_t n_inputs,
                       const packager_tensor *outputs, size_t n_outputs, packager_steps steps,
                       packager_report report);

static inline int packager_run(const packager_program *best, packager_model *model,
                               const packager_tensor *inputs, size_t n_inputs,
                               const packager_tensor *outputs, size_t n_outputs, double *seconds) {
    return packager_run_steps(best, model, inputs, n_inputs, outputs, n_outputs, ALL_STEPS,
                              (packager_report){seconds, NULL});
}

/* These four are as the header has them. */
int packager_seed(const packager_program *best, packager_model *model, uint64_t seed);
int packager_reset(const packager_program *best, packager_model *model);
int packager_state_length(const packager_program *best, packager_model *model, const char *state,
                          int64_t *length);
int packager_output_shape_before_run(const packager_program *best, packager_model *model,
                                     const packager_tensor *inputs, size_t n_inputs, size_t output,
                                     int64_t *shape);

/* For tools that repeat a run. Until a reset, runs leave the state as it is. */
int packager_freeze_state(const packager_program *best, packager_model *model);

/* For tools that look inside a run. No other call on the handle may be under way. */
int packager_read_arena(const packager_model *model, size_t offset, size_t bytes, void *copy);

void packager_close(packager_model *model);

int32_t packager_threads(const packager_model *model);

/* The index of the CPU level that runs, counting from the best. */
int32_t packager_variant(const packager_model *model);

#define PACKAGER_ERROR_BYTES 2048

const char *packager_last_error(void);

/* Sets this thread's last error, and returns the status of a failed call. */
int packager_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Short enough to leave room in a message for the cause and the fix. */
typedef struct {
    char text[PACKAGER_ERROR_BYTES * 3 / 4];
} packager_escaped;

/* A path for a message, with its control characters spelt out as Python spells them. */
packager_escaped packager_escape(const char *path);

#define NO_HOST_MEMORY "out of memory\n  raise the process's memory limit"

#endif
