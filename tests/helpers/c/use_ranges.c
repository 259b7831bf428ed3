/* Runs `spans`, which is ranged_model.py's, on buffers of exactly each run's size. */
#include <stdio.h>
#include <stdlib.h>

#include "spans.h"

static spans_model *model;
static int64_t shapes[7][3];
static packager_tensor tensors[7], *const in = tensors, *const out = tensors + 4;

static size_t elements(const packager_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->ndim; axis++) count *= (size_t)tensor->shape[axis];
    return count;
}

static void prepare(int64_t batch, int64_t past, int64_t n) {
    for (size_t i = 0; i < 7; i++) {
        free(tensors[i].data);
        int is_flat = i == 3 || i == 6;
        tensors[i] = (packager_tensor){NULL, PACKAGER_FLOAT32, is_flat ? 1 : 3, shapes[i], 0};
        shapes[i][0] = is_flat ? 4 : batch, shapes[i][1] = i ? n : past, shapes[i][2] = 4;
        if (i >= 4 && spans_output_shape(in, 4, i - 4, shapes[i])) exit(2);
        size_t count = elements(&tensors[i]);
        float *data = tensors[i].data = count ? malloc(count * sizeof *data) : NULL;
        for (size_t at = 0; at < count; at++) data[at] = (float)(at % 7);
    }
}

static void run(int batch, int past, int n) {
    prepare(batch, past, n);
    if (spans_run(model, in, 4, out, 3)) exit(3);
    printf("%d %d %d:", batch, past, n);
    for (size_t i = 0; i < 3; i++)
        for (size_t at = 0; at < elements(&out[i]); at++) printf(" %.9g", ((float *)out[i].data)[at]);
    puts("");
}

static void refused(const char *label, int status) {
    if (!status) exit(4);
    printf("%s: ", label);
    for (const char *at = spans_last_error(); *at; at++) putchar(*at == '\n' ? '|' : *at);
    puts("");
}

static void refuse_size(const char *label, int tensor, int axis, int64_t size) {
    prepare(1, 3, 4);
    shapes[tensor][axis] = size;
    refused(label, spans_run(model, in, 4, out, 3));
}

int main(void) {
    const packager_options options = {.threads = 2};
    if (spans_open(NULL, &options, &model)) return 1;
    size_t count;
    const packager_dimension *each = spans_dimensions(1, &count);
    for (; count-- > 0; each++)
        printf("%s: %d %d %d %d %d %s\n", each->name, (int)each->low, (int)each->high,
               (int)each->typical, (int)each->input, (int)each->axis, each->allowed);
    if (spans_dimensions(spans_N_SIGNATURES, &count) || count) return 5;
    printf("largest: %d %d %d\n", (int)spans_outputs(NULL)[0].shape[1], spans_OUTPUT_0_BYTES,
           spans_OUTPUT_0_MAX_BYTES);

    run(1, 0, 2);
    run(2, 5, 64);
    refuse_size("long", 1, 1, 66);
    refuse_size("odd", 1, 1, 3);
    refuse_size("negative", 0, 1, INT64_MIN);
    refuse_size("huge", 0, 1, (INT64_C(1) << 32) + 3);
    refuse_size("disagree", 2, 1, 6);
    refuse_size("batch", 0, 0, 3);
    refuse_size("output", 4, 1, 69);

    const packager_tensor_info *infos;
    prepare(1, 3, 4);
    refused("table", spans_outputs_for(in, 4, &infos));
    refused("fourth", spans_output_shape(in, 4, 3, shapes[4]));
    refused("nowhere", spans_output_shape(in, 4, 0, NULL));

    /* Side by side, which the largest sizes would not be. */
    static float both[28 + 16];
    packager_tensor close[] = {out[0], out[1], out[2]};
    close[0].data = both, close[1].data = both + 28;
    if (spans_run(model, in, 4, close, 3)) return 6;
    close[1].data = both + 27;
    refused("overlap", spans_run(model, in, 4, close, 3));
    close[1].data = NULL;
    refused("no data", spans_run(model, in, 4, close, 3));

    run(1, 3, 4);
    run(2, 3, 4);
    run(2, 1, 18);
    spans_close(model);
    return 0;
}
