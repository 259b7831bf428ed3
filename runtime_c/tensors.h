/* The checks on a run's inputs and outputs. */
#ifndef PACKAGER_TENSORS_H
#define PACKAGER_TENSORS_H

#include "runtime.h"

/* A role and a name, cut short so that it cannot push the cause out of the message. */
#define NAMED "%s \"%.400s\""

/* Reads the descriptions only, never the data. */
int packager_check_tensors(const packager_program *program, const packager_tensor *inputs,
                           size_t n_inputs, const packager_tensor *outputs, size_t n_outputs);

#endif
