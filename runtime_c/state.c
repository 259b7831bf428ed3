#include "state.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "tensors.h"

int packager_state_allocate(packager_carried *state, const packager_program *program) {
    if (program->n_states == 0) return 0;
    const packager_state *last = &program->states[program->n_states - 1];
    size_t n_axes = last->first_axis + (size_t)last->info.ndim;
    if (!(state->shapes[0] = calloc(2 * n_axes + 1, sizeof(int64_t))))
        return packager_fail(NO_HOST_MEMORY);
    state->shapes[1] = state->shapes[0] + n_axes;
    /* Huge pages make a cache quicker to read, but the first token then makes all of it resident. */
    size_t bytes = program->state_bytes;
    if (bytes <= program->params_bytes ? packager_map(&state->memory, bytes, -1)
                                       : packager_map_sparse(&state->memory, bytes))
        return 0;
    return packager_fail("cannot allocate %zu bytes for the state\n"
                         "  raise the process's memory limit, or build for a shorter state",
                         bytes);
}

void packager_state_free(packager_carried *state) {
    packager_unmap(&state->memory);
    free(state->shapes[0]);
}

static size_t current_side(const packager_carried *state) { return state->turn == 2; }

packager_held packager_state_held(const packager_carried *state) {
    return (packager_held){state->turn ? state->shapes[current_side(state)] : NULL};
}

char *packager_state_address(const packager_carried *state, const packager_program *program,
                             const packager_address *address) {
    const packager_state *own = &program->states[address->index];
    size_t side = current_side(state) ^ (address->region == PACKAGER_NEXT_STATE);
    size_t start = own->offset + (own->is_appended ? 0 : side * own->info.bytes);
    return state->memory.data + start + address->offset;
}

/* Only now is it known how much of a state with a ranged batch must be zero. */
void packager_state_prepare(packager_carried *state, const packager_program *program,
                            const packager_sizes *sizes) {
    for (size_t i = 0; state->turn == 0 && i < program->n_states; i++) {
        const packager_state *each = &program->states[i];
        size_t bytes = packager_element_bytes(each->info.dtype);
        for (int32_t axis = 0; axis < each->info.ndim; axis++)
            bytes *= (size_t)state_extent(each, axis, sizes);
        memset(state->memory.data + each->offset, 0, bytes);
    }
}

void packager_state_advance(packager_carried *state, const packager_program *program,
                            const packager_sizes *sizes, const int64_t *measured) {
    if (state->is_frozen) return;
    size_t next = !current_side(state);
    for (size_t i = 0; i < program->n_states; i++) {
        const packager_state *each = &program->states[i];
        int64_t *shape = state->shapes[next] + each->first_axis;
        for (int32_t axis = 0; axis < each->info.ndim; axis++)
            shape[axis] =
                axis == each->axis ? each->length(measured) : state_extent(each, axis, sizes);
    }
    atomic_signal_fence(memory_order_seq_cst);
    state->turn = (uint32_t)next + 1;
}
