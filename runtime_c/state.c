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
    return 0;
}

void packager_state_free(packager_carried *state) { free(state->shapes[0]); }

static size_t current_side(const packager_carried *state) { return state->turn == 2; }

packager_held packager_state_held(const packager_carried *state) {
    return (packager_held){state->turn ? state->shapes[current_side(state)] : NULL};
}

size_t packager_state_offset(const packager_carried *state, const packager_program *program,
                             const packager_address *address) {
    const packager_state *own = &program->states[address->index];
    size_t side = current_side(state) ^ (address->region == PACKAGER_NEXT_STATE);
    size_t start = own->offset + (own->is_appended ? 0 : side * own->info.bytes);
    return start + address->offset;
}

/* Only now is it known how much of a state with a ranged batch must be zero. */
size_t packager_state_blank_bytes(const packager_carried *state, const packager_state *own,
                                  const packager_sizes *sizes) {
    if (state->turn != 0) return 0;
    size_t bytes = packager_element_bytes(own->info.dtype);
    for (int32_t axis = 0; axis < own->info.ndim; axis++)
        bytes *= (size_t)state_extent(own, axis, sizes);
    return bytes;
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

int packager_reset(const packager_program *program, packager_model *model) {
    packager_carried *state = packager_take_handle(&program, model);
    if (!state) return 1;
    state->turn = 0;
    state->is_frozen = false;
    return packager_release_handle(model, 0);
}

int packager_freeze_state(const packager_program *program, packager_model *model) {
    packager_carried *state = packager_take_handle(&program, model);
    if (!state) return 1;
    state->is_frozen = true;
    return packager_release_handle(model, 0);
}

static int tell_state_length(const packager_program *program, packager_held held,
                             const char *name, int64_t *length) {
    if (!length) return packager_fail("length is NULL\n  pass the address of an int64_t");
    *length = 0;
    int64_t most = -1;
    for (size_t i = 0; i < program->n_states; i++) {
        const packager_state *each = &program->states[i];
        int64_t capacity = each->axis < 0 ? 0 : each->info.shape[each->axis];
        if (name ? strcmp(name, each->info.name) != 0 : capacity <= most) continue;
        most = capacity;
        *length = held_length(&held, each);
    }
    if (!name || most >= 0) return 0;
    return packager_fail("the model has no state \"%.400s\"\n  give the name of its input, or NULL",
                         packager_escape(name).text);
}

int packager_state_length(const packager_program *program, packager_model *model, const char *name,
                          int64_t *length) {
    const packager_carried *state = packager_take_handle(&program, model);
    if (!state) return 1;
    const packager_held held = packager_state_held(state);
    return packager_release_handle(model, tell_state_length(program, held, name, length));
}

int packager_output_shape_before_run(const packager_program *program, packager_model *model,
                                     const packager_tensor *inputs, size_t n_inputs, size_t output,
                                     int64_t *shape) {
    const packager_carried *state = packager_take_handle(&program, model);
    if (!state) return 1;
    const packager_held held = packager_state_held(state);
    return packager_release_handle(
        model, packager_output_shape(program, &held, inputs, n_inputs, output, shape));
}
