/* A program's kernels on a GPU, and the graphs that replay them. */
#ifndef PACKAGER_CUDA_LAUNCHES_H
#define PACKAGER_CUDA_LAUNCHES_H

#include "../sizes.h"
#include "../state.h"
#include "ports.h"

typedef struct {
    CUdeviceptr params, arena, scratch, state;
    const packager_carried *carried; /* which says where in `state` a run reads and writes */
    CUdeviceptr statuses; /* an int32_t for each step */
    CUdeviceptr sizes;    /* an int64_t for each ranged dimension */
    packager_port *ports; /* the inputs, then the outputs */
} packager_gpu_memory;

typedef struct packager_launches packager_launches;

/* Has the driver compile the PTX. The arguments must outlive the result, which is to be destroyed
 * after a failure too. */
int packager_launches_create(const packager_device *device, const packager_program *program,
                             const packager_gpu_memory *memory, packager_launches **launches);

/* Frees no more than the host's memory unless `has_context`. Does nothing with NULL. */
void packager_launches_destroy(packager_launches *launches, bool has_context);

/* Takes the grids and addresses of a ranged program's run, which must come before each. */
int packager_launches_resize(packager_launches *launches, const packager_sized *sized);

/* Queues these steps' kernels, on the addresses that the ports have now. */
int packager_launches_queue(packager_launches *launches, packager_steps steps);

/* Runs them all one by one instead, and gives each step's time on the GPU. */
int packager_launches_time(packager_launches *launches, double *seconds);

#endif
