/* One part of an app, which defines the function PART. That runs small_model.py's model through
 * whichever model.h is on the include path, and prints what it scales by, or the error. With
 * LIBRARY, it loads that by itself. */
#include <dlfcn.h>
#include <stdio.h>

#include "model.h"

#ifdef LIBRARY
#define CALL(function) \
    (__extension__(__typeof__(&function)) dlsym(dlopen(LIBRARY, RTLD_NOW), #function))
#else
#define CALL(function) function
#endif

void PART(void) {
    static float x[60] = {1}, bias[5], total[60], scaled[60];
    static const int64_t shape[] = model_INPUT_0_SHAPE, bias_shape[] = model_INPUT_1_SHAPE;
    packager_tensor inputs[] = {{x, 1, 4, shape, 0}, {bias, 1, 1, bias_shape, 0}};
    packager_tensor outputs[] = {{total, 1, 4, shape, 0}, {scaled, 1, 4, shape, 0}};
    model_model *model;
    if (CALL(model_open)(NULL, NULL, &model) || CALL(model_run)(model, inputs, 2, outputs, 2))
        puts(CALL(model_last_error)());
    else
        printf("%g\n", scaled[0]);
    CALL(model_close)(model);
}
