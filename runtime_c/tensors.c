#include "tensors.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define FOLLOW_HEADER "\n  pass what the model's header describes"
#define ASK_FOR_OUTPUTS "\n  the outputs' shapes follow the inputs': the _outputs_for call gives them"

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

static int check_type(const char *role, const packager_tensor_info *expected,
                      const packager_tensor *given) {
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
    return 0;
}

static bool has_shape(const packager_tensor *given, const packager_tensor_info *expected) {
    for (int32_t axis = 0; axis < given->ndim; axis++)
        if (given->shape[axis] != expected->shape[axis]) return false;
    return true;
}

static int check_shape(const char *role, const packager_tensor_info *expected,
                       const packager_tensor *given, const char *fix) {
    if (has_shape(given, expected)) return 0;
    return packager_fail(NAMED " has shape %s, expected %s%s", role, expected->name,
                         shape_phrase(given->shape, given->ndim).text,
                         shape_phrase(expected->shape, expected->ndim).text, fix);
}

static int check_data(const char *role, const packager_tensor_info *expected,
                      const packager_tensor *given, bool has_gpu) {
    const char *name = expected->name;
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

static int check_count(const char *role, size_t n_expected, const packager_tensor *given,
                       size_t n_given) {
    if (n_given != n_expected)
        return packager_fail("got %zu %s%s, expected %zu" FOLLOW_HEADER, n_given, role,
                             n_given == 1 ? "" : "s", n_expected);
    if (n_given > 0 && !given)
        return packager_fail("the array of %ss is NULL" FOLLOW_HEADER, role);
    return 0;
}

/* Whether the input's shape tells the programs apart. */
static bool varies(const packager_program *first, size_t input) {
    const packager_tensor_info *info = &first->inputs[input];
    const packager_tensor like_first = {NULL, info->dtype, info->ndim, info->shape, 0};
    FOR_EACH_SHAPE(each, first)
        if (!has_shape(&like_first, &each->inputs[input])) return true;
    return false;
}

typedef struct {
    char text[PACKAGER_ERROR_BYTES];
    size_t length;
} message;

/* What does not fit becomes an ellipsis. */
__attribute__((format(printf, 2, 3))) static void append(message *to, const char *format, ...) {
    const size_t limit = sizeof to->text - sizeof "...";
    if (to->length >= limit) return;
    va_list arguments;
    va_start(arguments, format);
    to->length += (size_t)vsnprintf(to->text + to->length, limit - to->length, format, arguments);
    va_end(arguments);
    if (to->length >= limit) strcpy(to->text + limit - 1, "...");
}

static void refuse_shapes(const packager_program *first, const packager_tensor *inputs) {
    message said = {"", 0};
    for (size_t i = 0; i < first->n_inputs; i++)
        if (varies(first, i))
            append(&said, "%s" NAMED " has shape %s", said.length ? ", " : "", "input",
                   first->inputs[i].name, shape_phrase(inputs[i].shape, inputs[i].ndim).text);
    append(&said, ", which the model was not built for\n  build for it with --dim, or pass:");
    FOR_EACH_SHAPE(each, first) {
        append(&said, "\n   ");
        for (size_t i = 0; i < first->n_inputs; i++)
            if (varies(first, i))
                append(&said, " %s",
                       shape_phrase(each->inputs[i].shape, each->inputs[i].ndim).text);
    }
    packager_fail("%s", said.text);
}

const packager_program *packager_pick_shape(const packager_program *first,
                                            const packager_tensor *inputs, size_t n_inputs) {
    /* A size cannot change an input's type or rank, so the first program speaks for all. */
    if (check_count("input", first->n_inputs, inputs, n_inputs)) return NULL;
    for (size_t i = 0; i < n_inputs; i++)
        if (check_type("input", &first->inputs[i], &inputs[i])) return NULL;
    FOR_EACH_SHAPE(each, first) {
        size_t fitting = 0;
        while (fitting < n_inputs && has_shape(&inputs[fitting], &each->inputs[fitting])) fitting++;
        if (fitting == n_inputs) return each;
    }
    for (size_t i = 0; i < n_inputs; i++)
        if (!varies(first, i) && check_shape("input", &first->inputs[i], &inputs[i], FOLLOW_HEADER))
            return NULL;
    refuse_shapes(first, inputs);
    return NULL;
}

const packager_program *packager_check_tensors(const packager_program *first,
                                               const packager_tensor *inputs, size_t n_inputs,
                                               const packager_tensor *outputs, size_t n_outputs) {
    const packager_program *program = packager_pick_shape(first, inputs, n_inputs);
    if (!program) return NULL;
    bool has_gpu = program->gpu != NULL;
    for (size_t i = 0; i < n_inputs; i++)
        if (check_data("input", &program->inputs[i], &inputs[i], has_gpu)) return NULL;
    if (check_count("output", program->n_outputs, outputs, n_outputs)) return NULL;
    const char *fix = first->next_shape ? ASK_FOR_OUTPUTS : FOLLOW_HEADER;
    for (size_t i = 0; i < n_outputs; i++) {
        const packager_tensor_info *output = &program->outputs[i];
        if (check_type("output", output, &outputs[i]) ||
            check_shape("output", output, &outputs[i], fix) ||
            check_data("output", output, &outputs[i], has_gpu))
            return NULL;
    }
    return program;
}
