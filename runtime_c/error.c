/* The last error of each thread. */
#include <stdarg.h>
#include <stdio.h>

#include "runtime.h"

static _Thread_local char last_error[PACKAGER_ERROR_BYTES];

int packager_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return 1;
}

const char *packager_last_error(void) { return last_error; }
