#include "overlap.h"

#include <stdbool.h>
#include <stdlib.h>

#include "tensors.h"

packager_extent *packager_allocate_extents(const packager_program *program) {
    return calloc(program->n_inputs + program->n_outputs + 1, sizeof(packager_extent));
}

static void sift_down(packager_extent *heap, size_t count, size_t at, packager_extent moved) {
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && heap[child + 1].first > heap[child].first) child++;
        if (heap[child].first <= moved.first) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

/* Heapsort, because qsort may allocate. */
static void sort_by_address(packager_extent *extents, size_t count) {
    for (size_t at = count / 2; at-- > 0;) sift_down(extents, count, at, extents[at]);
    while (count-- > 1) {
        packager_extent moved = extents[count];
        extents[count] = extents[0];
        sift_down(extents, count, 0, moved);
    }
}

static int refuse_overlap(const packager_program *program, size_t a, size_t b) {
    size_t output = a > b ? a : b, other = a > b ? b : a;
    bool is_input = other < program->n_inputs;
    return packager_fail(NAMED " overlaps " NAMED "\n  give each output a buffer of its own",
                         "output", port_info(program, output)->name, is_input ? "input" : "output",
                         port_info(program, other)->name);
}

int packager_check_overlap(const packager_program *program, const packager_tensor *inputs,
                           const packager_tensor *outputs, packager_extent *extents) {
    size_t n_inputs = program->n_inputs, count = 0;
    for (size_t port = 0; port < n_inputs + program->n_outputs; port++) {
        size_t bytes = port_info(program, port)->bytes;
        if (bytes == 0) continue;
        const packager_tensor *tensor = port < n_inputs ? &inputs[port] : &outputs[port - n_inputs];
        uintptr_t first = (uintptr_t)tensor->data, last = first + (bytes - 1);
        extents[count++] = (packager_extent){first, last < first ? UINTPTR_MAX : last, port};
    }
    sort_by_address(extents, count);

    /* Only inputs have overlapped so far, so an output that reaches here reaches furthest. */
    const packager_extent *furthest = extents;
    for (const packager_extent *each = extents + 1; each < extents + count; each++) {
        bool has_output = each->port >= n_inputs || furthest->port >= n_inputs;
        if (has_output && each->first <= furthest->last)
            return refuse_overlap(program, each->port, furthest->port);
        if (each->last > furthest->last) furthest = each;
    }
    return 0;
}
