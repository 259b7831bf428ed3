/* What a CUDA model's generated C file gives to the runtime, beyond runtime.h. */
#ifndef PACKAGER_CUDA_PROGRAM_H
#define PACKAGER_CUDA_PROGRAM_H

#include <stdbool.h>

#include "../runtime.h"

/* Its kernel takes the step's arguments, then the scratch, then the step's status word. */
typedef struct {
    uint32_t step;
    uint32_t n_arguments; /* the step's */
    uint32_t module;
    const char *entry;
    uint32_t blocks; /* with ranges, for the typical sizes */
    uint32_t threads;
    uint32_t shared_bytes; /* beyond what its kernel declares */
} packager_launch;

typedef struct packager_gpu_program {
    int32_t capability; /* the oldest GPU that can run it: 75 for sm_75 */
    int32_t driver;     /* the oldest CUDA that can read its PTX: 10020 for 10.2 */
    bool may_overlap;   /* each kernel waits for the one before, so it can be launched early */
    const char *const *modules; /* PTX */
    size_t n_modules;
    const packager_launch *launches; /* in order, so by step */
    size_t n_launches;
    const char *const *graphs; /* each has '1' for a launch that is in it, and '0' for the others */
    size_t n_graphs;
} packager_gpu_program;

/* The name of the GPU that the model runs on. */
const char *packager_device_name(const packager_model *model);

/* Returns once the work that is queued on `stream` is done. */
int packager_wait(const packager_model *model, void *stream);

#endif
