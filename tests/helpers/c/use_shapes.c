/* Runs every shape of `rows`, which doubles x, with buffers sized by the header's macros. */
#include <stdio.h>

#include "rows.h"

static float x[rows_INPUT_0_MAX_ELEMENTS], y[rows_OUTPUT_0_MAX_ELEMENTS];

int main(void) {
    rows_model *model;
    const packager_tensor_info *in, *out;
    if (rows_open(NULL, NULL, &model)) return 1;
    for (int i = 0; i < rows_INPUT_0_MAX_ELEMENTS; i++) x[i] = (float)i;

    size_t count = 0;
    for (; (in = rows_inputs_at(count)); count++) {
        packager_tensor input = {NULL, in->dtype, in->ndim, in->shape, 0};
        if (rows_outputs_for(&input, 1, &out)) return 2;
        packager_tensor output = {y, out->dtype, out->ndim, out->shape, 0};
        int64_t shape[rows_OUTPUT_0_NDIM];
        if (rows_output_shape(&input, 1, 0, shape) || shape[0] != out->shape[0] ||
            rows_dimensions(count, NULL))
            return 9;
        input.data = x;
        if (rows_run(model, &input, 1, &output, 1)) return 3;
        printf("%dx%d gives %dx%d, ending in %g\n", (int)in->shape[0], (int)in->shape[1],
               (int)out->shape[0], (int)out->shape[1], y[out->bytes / sizeof *y - 1]);
    }
    if (count != rows_N_SIGNATURES) return 4;

    const int64_t unknown[] = {2, 3}, known[] = {4, 3}, other_output[] = {3, 1};
    packager_tensor input = {x, PACKAGER_FLOAT32, 2, unknown, 0};
    packager_tensor output = {y, PACKAGER_FLOAT32, 2, other_output, 0};
    if (!rows_outputs_for(&input, 1, &out) || out) return 5;
    puts(rows_last_error());
    if (!rows_run(model, &input, 1, &output, 1)) return 6;
    puts(rows_last_error());
    input.shape = known;
    if (!rows_run(model, &input, 1, &output, 1)) return 7;
    puts(rows_last_error());
    if (!rows_outputs_for(&input, 2, &out) || !rows_outputs_for(&input, 1, NULL)) return 8;
    rows_close(model);
    return 0;
}
