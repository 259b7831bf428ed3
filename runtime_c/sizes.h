/* A ranged program at one run's sizes, on the CPU or on a GPU. */
#ifndef PACKAGER_SIZES_H
#define PACKAGER_SIZES_H

#include "ranges.h"

typedef struct {
    /* Reads as a fixed program does: with the true task counts and ports' bytes, and with arena
     * offsets from the arena's start. The ports' shapes stay the largest. */
    packager_program program;
    int64_t *sizes;       /* what a PACKAGER_SIZES address points at */
    int64_t *values;      /* launch n has values[program.ranges->grids[n]] blocks, maybe none */

    bool is_packed;
    size_t arena_end; /* of the last block */
    packager_tensor_info *ports;
    packager_step *steps;
    packager_address *addresses;
    size_t *starts; /* of each block */
    size_t *tops;   /* for each step, the end of the blocks so far that are alive in it */
} packager_sized;

/* Gives a zeroed `sized` room for any of the shapes from `first` on, since a run may not allocate.
 * Free it after a failure too. */
int packager_sized_allocate(packager_sized *sized, const packager_program *first);

void packager_sized_free(packager_sized *sized);

/* Whether `packager_resize` would change nothing. */
bool packager_is_sized(const packager_sized *sized, const packager_program *program,
                       const packager_sizes *sizes, packager_steps steps);

/* For sizes from packager_check_tensors. Returns `&sized->program`, or `program` if it is fixed.
 * ALL_STEPS packs the arena towards its front. Other steps leave each block where graph.json says. */
const packager_program *packager_resize(packager_sized *sized, const packager_program *program,
                                        const packager_sizes *sizes, packager_steps steps);

/* For a program with `controls`: brings a step's tasks and addresses up to date with the sizes that
 * have been measured. */
void packager_resize_step(packager_sized *sized, const packager_program *program, size_t step);

/* After the step that writes this measurement, or that was skipped. Fails if the size does not fit. */
int packager_measure(packager_sized *sized, size_t measurement, bool was_written);

#endif
