#include "sizes.h"

#include <stdlib.h>
#include <string.h>

#include "handle.h"
#include "tensors.h"

int packager_sized_allocate(packager_sized *sized, const packager_program *first) {
    size_t n_values = 0, n_blocks = 0, n_sizes = 0;
    FOR_EACH_SHAPE(each, first) {
        if (!each->ranges) continue;
        n_values = larger(n_values, each->ranges->n_values);
        n_blocks = larger(n_blocks, each->ranges->n_blocks);
        n_sizes = larger(n_sizes, each->ranges->n_dimensions + each->ranges->n_measurements);
    }
    if (n_values == 0) return 0;
    const packager_needs most = largest_needs(first);
    sized->sizes = calloc(n_sizes, sizeof *sized->sizes);
    sized->values = calloc(n_values, sizeof *sized->values);
    sized->ports = calloc(first->n_inputs + first->n_outputs, sizeof *sized->ports);
    sized->steps = calloc(most.n_steps + 1, sizeof *sized->steps);
    sized->addresses = calloc(most.n_addresses + 1, sizeof *sized->addresses);
    sized->starts = calloc(n_blocks + 1, sizeof *sized->starts);
    sized->tops = calloc(most.n_steps + 1, sizeof *sized->tops);
    bool has_all = sized->sizes && sized->values && sized->ports && sized->steps &&
                   sized->addresses && sized->starts && sized->tops;
    return has_all ? 0 : packager_fail(NO_HOST_MEMORY);
}

void packager_sized_free(packager_sized *sized) {
    free(sized->sizes);
    free(sized->values);
    free(sized->ports);
    free(sized->steps);
    free(sized->addresses);
    free(sized->starts);
    free(sized->tops);
}

bool packager_is_sized(const packager_sized *sized, const packager_program *program,
                       const packager_sizes *sizes, packager_steps steps) {
    const packager_ranges *ranges = program->ranges;
    return !ranges || (sized->program.ranges == ranges && sized->is_packed == IS_WHOLE_RUN(steps) &&
                       !memcmp(sized->sizes, sizes, ranges->n_dimensions * sizeof *sizes->of));
}

/* Right above the earlier blocks that share a step with it, which is never above its own offset. */
static size_t stack_block(size_t *tops, const packager_block *block, size_t bytes) {
    size_t start = 0;
    if (bytes == 0) return 0;
    for (uint32_t i = block->first_step; i <= block->last_step; i++) start = larger(start, tops[i]);
    for (uint32_t i = block->first_step; i <= block->last_step; i++) tops[i] = start + bytes;
    return start;
}

static void place_blocks(packager_sized *sized, const packager_program *program) {
    memset(sized->tops, 0, program->n_steps * sizeof *sized->tops);
    sized->arena_end = 0;
    for (size_t i = 0; i < program->ranges->n_blocks; i++) {
        const packager_block *block = &program->ranges->blocks[i];
        size_t bytes = (size_t)sized->values[block->bytes];
        sized->starts[i] = sized->is_packed ? stack_block(sized->tops, block, bytes) : block->offset;
        sized->arena_end = larger(sized->arena_end, sized->starts[i] + bytes);
    }
}

void packager_resize_step(packager_sized *sized, const packager_program *program, size_t step) {
    const packager_ranges *ranges = program->ranges;
    sized->steps[step] = program->steps[step];
    if (ranges->tasks[step]) sized->steps[step].tasks = (int32_t)sized->values[ranges->tasks[step]];
    for (size_t i = program->steps[step].first_argument; i < arguments_end(program, step); i++) {
        packager_address *address = &sized->addresses[i];
        *address = program->addresses[i];
        /* Only an empty tensor can start before its buffer, as the last of no rows does. */
        if (ranges->offsets[i])
            address->offset = (size_t)packager_max(sized->values[ranges->offsets[i]], 0);
        if (address->region == PACKAGER_ARENA) address->offset += sized->starts[address->index];
    }
}

const packager_program *packager_resize(packager_sized *sized, const packager_program *program,
                                        const packager_sizes *sizes, packager_steps steps) {
    const packager_ranges *ranges = program->ranges;
    if (!ranges) return program;
    memcpy(sized->sizes, sizes, ranges->n_dimensions * sizeof *sizes->of);
    sized->is_packed = IS_WHOLE_RUN(steps);
    ranges->work_out(sizes->of, sized->values);
    place_blocks(sized, program);

    for (size_t i = 0; i < program->n_inputs + program->n_outputs; i++) {
        sized->ports[i] = *port_info(program, i);
        sized->ports[i].bytes = packager_port_bytes(program, i, sizes);
    }
    for (size_t i = 0; i < program->n_steps; i++) packager_resize_step(sized, program, i);
    sized->program = *program;
    sized->program.inputs = sized->ports;
    sized->program.outputs = sized->ports + program->n_inputs;
    sized->program.steps = sized->steps;
    sized->program.addresses = sized->addresses;
    return &sized->program;
}

#define WOULD_BE "%.400s: %.500s would be %" PRId64

int packager_measure(packager_sized *sized, size_t measurement, bool was_written) {
    const packager_ranges *ranges = sized->program.ranges;
    const packager_measurement *own = &ranges->measurements[measurement];
    int64_t *size = &sized->sizes[ranges->n_dimensions + measurement];
    const int64_t found = was_written ? *size : own->low;
    *size = packager_min(packager_max(found, own->low), own->high); /* for formulas, come what may */
    if (found > own->high && own->flagged)
        return packager_fail(WOULD_BE ", and the bundle has room for %" PRId64 "\n"
                             "  build it with --max-size %.500s=%" PRId64 " or more",
                             own->node, own->subject, found, own->high, own->flagged, found);
    if (found != *size)
        return packager_fail(WOULD_BE ", and must be %" PRId64 " to %" PRId64 "\n"
                             "  check the inputs that it is computed from",
                             own->node, own->subject, found, own->low, own->high);
    for (size_t i = 0; i < own->n_requirements; i++)
        if (!requirement_holds(&own->requirements[i], sized->sizes))
            return packager_fail("%.1000s\n  check the inputs: in this run, %.500s (measured_%zu) "
                                 "is %" PRId64, own->requirements[i].gap.text, own->subject,
                                 ranges->n_dimensions + measurement, found);
    own->work_out(sized->sizes, sized->values);
    return 0;
}
