/* The check that a run's outputs alias nothing, which its kernels assume. */
#ifndef PACKAGER_OVERLAP_H
#define PACKAGER_OVERLAP_H

#include "runtime.h"

typedef struct {
    uintptr_t first, last; /* bytes */
    size_t port;           /* counts the inputs, then the outputs */
} packager_extent;

/* Working memory for the check, since a run may not allocate. NULL if there is none; free it. */
packager_extent *packager_allocate_extents(const packager_program *program);

/* For tensors that have passed packager_check_tensors. */
int packager_check_overlap(const packager_program *program, const packager_tensor *inputs,
                           const packager_tensor *outputs, packager_extent *extents);

#endif
