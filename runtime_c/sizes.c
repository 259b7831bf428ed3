#include "sizes.h"

#include <stdlib.h>
#include <string.h>

#include "handle.h"
#include "tensors.h"

int packager_sized_allocate(packager_sized *sized, const packager_program *first) {
    size_t n_values = 0, n_blocks = 0;
    FOR_EACH_SHAPE(each, first) {
        if (!each->ranges) continue;
        n_values = larger(n_values, each->ranges->n_values);
        n_blocks = larger(n_blocks, each->ranges->n_blocks);
    }
    if (n_values == 0) return 0;
    const packager_needs most = largest_needs(first);
    sized->values = calloc(n_values, sizeof *sized->values);
    sized->ports = calloc(first->n_inputs + first->n_outputs, sizeof *sized->ports);
    sized->steps = calloc(most.n_steps + 1, sizeof *sized->steps);
    sized->addresses = calloc(most.n_addresses + 1, sizeof *sized->addresses);
    sized->starts = calloc(n_blocks + 1, sizeof *sized->starts);
    sized->tops = calloc(most.n_steps + 1, sizeof *sized->tops);
    bool has_all = sized->values && sized->ports && sized->steps && sized->addresses &&
                   sized->starts && sized->tops;
    return has_all ? 0 : packager_fail(NO_HOST_MEMORY);
}

void packager_sized_free(packager_sized *sized) {
    free(sized->values);
    free(sized->ports);
    free(sized->steps);
    free(sized->addresses);
    free(sized->starts);
    free(sized->tops);
}

static bool is_whole_run(packager_steps steps) { return steps.end == ALL_STEPS.end; }

bool packager_is_sized(const packager_sized *sized, const packager_program *program,
                       const packager_sizes *sizes, packager_steps steps) {
    const packager_ranges *ranges = program->ranges;
    return !ranges || (sized->program.ranges == ranges && sized->is_packed == is_whole_run(steps) &&
                       !memcmp(&sized->sizes, sizes, ranges->n_dimensions * sizeof *sizes->of));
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
    for (size_t i = 0; i < program->ranges->n_blocks; i++) {
        const packager_block *block = &program->ranges->blocks[i];
        size_t bytes = (size_t)sized->values[block->bytes];
        sized->starts[i] = sized->is_packed ? stack_block(sized->tops, block, bytes) : block->offset;
    }
}

const packager_program *packager_resize(packager_sized *sized, const packager_program *program,
                                        const packager_sizes *sizes, packager_steps steps) {
    const packager_ranges *ranges = program->ranges;
    if (!ranges) return program;
    memcpy(&sized->sizes, sizes, ranges->n_dimensions * sizeof *sizes->of);
    sized->is_packed = is_whole_run(steps);
    ranges->work_out(sizes->of, sized->values);
    place_blocks(sized, program);

    for (size_t i = 0; i < program->n_inputs + program->n_outputs; i++) {
        sized->ports[i] = *port_info(program, i);
        sized->ports[i].bytes = packager_port_bytes(program, i, sizes);
    }
    for (size_t i = 0; i < program->n_steps; i++) {
        sized->steps[i] = program->steps[i];
        if (ranges->tasks[i]) sized->steps[i].tasks = (int32_t)sized->values[ranges->tasks[i]];
    }
    for (size_t i = 0; i < program->n_addresses; i++) {
        packager_address *address = &sized->addresses[i];
        *address = program->addresses[i];
        /* Only an empty tensor can start before its buffer, as the last of no rows does. */
        if (ranges->offsets[i])
            address->offset = (size_t)packager_max(sized->values[ranges->offsets[i]], 0);
        if (address->region == PACKAGER_ARENA) address->offset += sized->starts[address->index];
    }
    sized->program = *program;
    sized->program.inputs = sized->ports;
    sized->program.outputs = sized->ports + program->n_inputs;
    sized->program.steps = sized->steps;
    sized->program.addresses = sized->addresses;
    return &sized->program;
}
