/* The checks on a run's inputs and outputs. */
#ifndef PACKAGER_TENSORS_H
#define PACKAGER_TENSORS_H

#include "ranges.h"

/* A role and a name, cut short so that it cannot push the cause out of the message. */
#define NAMED "%s \"%.400s\""

/* `port` counts the inputs, then the outputs. */
static inline const packager_tensor_info *port_info(const packager_program *program, size_t port) {
    return port < program->n_inputs ? &program->inputs[port]
                                    : &program->outputs[port - program->n_inputs];
}

size_t packager_port_bytes(const packager_program *program, size_t port,
                           const packager_sizes *sizes);

/* After a run that left these sizes. `shapes` is as NAME_run_with_shapes has it. */
void packager_tell_shapes(const packager_program *program, const int64_t *sizes,
                          int64_t *const *shapes);

/* Whether the shape of an input or output varies. */
bool packager_has_open_ports(const packager_program *program);

size_t packager_element_bytes(int32_t dtype);

/* The program among `first` and its other shapes that takes these inputs. NULL after a failure.
 * If it has ranges, `sizes` gets those of its dimensions.
 * With a NULL `held`, whatever depends on a state goes unchecked. */
const packager_program *packager_pick_shape(const packager_program *first,
                                            const packager_held *held,
                                            const packager_tensor *inputs, size_t n_inputs,
                                            packager_sizes *sizes);

/* The same, with each tensor checked too. Reads the descriptions only, never the data. */
const packager_program *packager_check_tensors(const packager_program *first,
                                               const packager_held *held,
                                               const packager_tensor *inputs, size_t n_inputs,
                                               const packager_tensor *outputs, size_t n_outputs,
                                               packager_sizes *sizes);

/* As NAME_output_shape. */
int packager_output_shape(const packager_program *first, const packager_held *held,
                          const packager_tensor *inputs, size_t n_inputs, size_t output,
                          int64_t *shape);

#endif
