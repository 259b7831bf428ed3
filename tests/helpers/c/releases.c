/* Runs the model `third`, and with WITH_NOW the model `now` too. Every input element is 1.
 * Prints the sum of each one's output, for its last shape. */
#include <stdio.h>

#include "third.h"
#ifdef WITH_NOW
#include "now.h"
#endif

static float x[third_INPUT_0_MAX_ELEMENTS];

static packager_tensor tensor(float *data, const packager_tensor_info *info) {
    return (packager_tensor){data, info->dtype, info->ndim, info->shape, 0};
}

#define RUN(name) \
    do { \
        const packager_options checked = {.flags = PACKAGER_CHECK_PARAMS}; \
        const packager_tensor_info *result; \
        float y[name##_OUTPUT_0_MAX_ELEMENTS] = {0}, sum = 0; \
        name##_model *model; \
        packager_tensor input = tensor(x, name##_inputs_at(name##_N_SIGNATURES - 1)); \
        if (name##_open(NULL, &checked, &model) || name##_outputs_for(&input, 1, &result)) \
            return 1; \
        packager_tensor output = tensor(y, result); \
        if (name##_run(model, &input, 1, &output, 1)) return 2; \
        name##_close(model); \
        for (size_t i = 0; i < result->bytes / sizeof *y; i++) sum += y[i]; \
        printf("%g\n", sum); \
    } while (0)

int main(void) {
    for (size_t i = 0; i < sizeof x / sizeof *x; i++) x[i] = 1;
    RUN(third);
#ifdef WITH_NOW
    RUN(now);
#endif
    return 0;
}
