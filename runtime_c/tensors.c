#include "tensors.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>

#define FOLLOW_HEADER "\n  pass what the model's header describes"

static const struct {
    const char *name;
    size_t bytes;
} dtypes[] = {
    [PACKAGER_FLOAT32] = {"float32", 4},   [PACKAGER_UINT8] = {"uint8", 1},
    [PACKAGER_INT8] = {"int8", 1},         [PACKAGER_UINT16] = {"uint16", 2},
    [PACKAGER_INT16] = {"int16", 2},       [PACKAGER_INT32] = {"int32", 4},
    [PACKAGER_INT64] = {"int64", 8},       [PACKAGER_BOOL] = {"bool", 1},
    [PACKAGER_FLOAT16] = {"float16", 2},   [PACKAGER_FLOAT64] = {"float64", 8},
    [PACKAGER_UINT32] = {"uint32", 4},     [PACKAGER_UINT64] = {"uint64", 8},
    [PACKAGER_BFLOAT16] = {"bfloat16", 2},
};

typedef struct {
    char text[256];
} phrase;

static phrase dtype_phrase(int32_t dtype) {
    phrase result;
    if ((uint32_t)dtype < sizeof dtypes / sizeof *dtypes && dtypes[dtype].name)
        snprintf(result.text, sizeof result.text, "%s", dtypes[dtype].name);
    else
        snprintf(result.text, sizeof result.text, "%" PRId32 " (unknown)", dtype);
    return result;
}

static phrase shape_phrase(const int64_t *shape, int32_t ndim) {
    phrase result = {"["};
    const size_t longest_item = sizeof ", -9223372036854775808, ...]";
    size_t length = 1;
    int32_t axis = 0;
    for (; axis < ndim && length + longest_item <= sizeof result.text; axis++)
        length += (size_t)snprintf(result.text + length, sizeof result.text - length,
                                   "%s%" PRId64, axis ? ", " : "", shape[axis]);
    snprintf(result.text + length, sizeof result.text - length, "%s]", axis < ndim ? ", ..." : "");
    return result;
}

static int check_tensor(const char *role, const packager_tensor_info *expected,
                        const packager_tensor *given, bool has_gpu) {
    const char *name = expected->name;
    if (given->dtype != expected->dtype)
        return packager_fail(NAMED " has dtype %s, expected %s" FOLLOW_HEADER, role, name,
                             dtype_phrase(given->dtype).text, dtype_phrase(expected->dtype).text);
    /* With a wrong rank, nothing says how much of `shape` can be read. */
    if (given->ndim != expected->ndim)
        return packager_fail(NAMED " has rank %" PRId32 ", expected rank %" PRId32 " with shape %s"
                             FOLLOW_HEADER, role, name, given->ndim, expected->ndim,
                             shape_phrase(expected->shape, expected->ndim).text);
    if (given->ndim > 0 && !given->shape)
        return packager_fail(NAMED " has a NULL shape, expected %s" FOLLOW_HEADER, role, name,
                             shape_phrase(expected->shape, expected->ndim).text);
    for (int32_t axis = 0; axis < given->ndim; axis++)
        if (given->shape[axis] != expected->shape[axis])
            return packager_fail(NAMED " has shape %s, expected %s" FOLLOW_HEADER, role, name,
                                 shape_phrase(given->shape, given->ndim).text,
                                 shape_phrase(expected->shape, expected->ndim).text);
    if (has_gpu && given->device != 0 && given->device != 1)
        return packager_fail(NAMED " is on device %" PRId32 ", expected 0 or 1\n"
                             "  0 is host memory and 1 the model's GPU, whichever that is",
                             role, name, given->device);
    if (!has_gpu && given->device != 0)
        return packager_fail(NAMED " is on device %" PRId32 ", expected 0\n"
                             "  this model runs on the CPU: pass host memory",
                             role, name, given->device);
    if (expected->bytes == 0) return 0;
    if (!given->data)
        return packager_fail(NAMED " has NULL data\n  point it at %zu bytes", role, name,
                             expected->bytes);
    size_t element_bytes = dtypes[expected->dtype].bytes;
    if ((uintptr_t)given->data & (element_bytes - 1))
        return packager_fail(NAMED " is not aligned to its %zu-byte elements\n"
                             "  use a buffer whose address is a multiple of %zu",
                             role, name, element_bytes, element_bytes);
    return 0;
}

static int check_list(const char *role, const packager_tensor_info *expected, size_t n_expected,
                      const packager_tensor *given, size_t n_given, bool has_gpu) {
    if (n_given != n_expected)
        return packager_fail("got %zu %s%s, expected %zu" FOLLOW_HEADER, n_given, role,
                             n_given == 1 ? "" : "s", n_expected);
    if (n_given > 0 && !given)
        return packager_fail("the array of %ss is NULL" FOLLOW_HEADER, role);
    for (size_t i = 0; i < n_given; i++)
        if (check_tensor(role, &expected[i], &given[i], has_gpu)) return 1;
    return 0;
}

static bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    if (a_bytes == 0 || b_bytes == 0) return false;
    return (uintptr_t)a - (uintptr_t)b < b_bytes || (uintptr_t)b - (uintptr_t)a < a_bytes;
}

static int check_apart(const packager_tensor_info *output, const void *data, const char *role,
                       const packager_tensor_info *infos, const packager_tensor *others,
                       size_t count) {
    for (size_t i = 0; i < count; i++)
        if (overlap(data, output->bytes, others[i].data, infos[i].bytes))
            return packager_fail(NAMED " overlaps " NAMED "\n"
                                 "  give each output a buffer of its own",
                                 "output", output->name, role, infos[i].name);
    return 0;
}

int packager_check_tensors(const packager_program *program, const packager_tensor *inputs,
                           size_t n_inputs, const packager_tensor *outputs, size_t n_outputs) {
    bool has_gpu = program->gpu != NULL;
    if (check_list("input", program->inputs, program->n_inputs, inputs, n_inputs, has_gpu) ||
        check_list("output", program->outputs, program->n_outputs, outputs, n_outputs, has_gpu))
        return 1;
    /* Kernels assume that what they write aliases nothing. */
    for (size_t i = 0; i < n_outputs; i++) {
        const packager_tensor_info *output = &program->outputs[i];
        if (check_apart(output, outputs[i].data, "input", program->inputs, inputs, n_inputs) ||
            check_apart(output, outputs[i].data, "output", program->outputs, outputs, i))
            return 1;
    }
    return 0;
}
