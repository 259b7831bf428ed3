/* Runs a bundle named "model" once, on zeros: first_result LIBRARY THREADS FLAGS
 *
 * Prints the monotonic clock before the open, after it and at the result, then the peak of resident
 * bytes less the inputs and outputs, which are the caller's. footprint.py puts the bundle's header
 * before this text. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CALL(function) ((__typeof__(&function))dlsym(library, #function))

static size_t callers_bytes;

static void allocate(const packager_tensor_info *infos, size_t count, packager_tensor *tensors) {
    for (size_t n = 0; n < count; n++) {
        void *data = malloc(infos[n].bytes + 1);
        if (!data) exit(1);
        memset(data, 0, infos[n].bytes);
        tensors[n] = (packager_tensor){data, infos[n].dtype, infos[n].ndim, infos[n].shape, 0};
        callers_bytes += infos[n].bytes;
    }
}

/* getrusage would give the parent's peak, which outlasts exec. */
static size_t peak_bytes(void) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    size_t kibibytes = 0;
    while (status && fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %zu", &kibibytes);
    if (kibibytes == 0) exit(1);
    return kibibytes * 1024;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int argc, char **argv) {
    void *library = argc == 4 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library) {
        fprintf(stderr, "%s\n", argc == 4 ? dlerror() : "arguments: LIBRARY THREADS FLAGS");
        return 1;
    }
    size_t n_inputs, n_outputs;
    const packager_tensor_info *input_infos = CALL(model_inputs)(&n_inputs);
    const packager_tensor_info *output_infos = CALL(model_outputs)(&n_outputs);
    packager_tensor inputs[n_inputs + 1], outputs[n_outputs];
    allocate(input_infos, n_inputs, inputs);
    allocate(output_infos, n_outputs, outputs);

    model_model *model;
    packager_options options = {.threads = atoi(argv[2]), .flags = (uint64_t)atoi(argv[3])};
    double started = now();
    int status = CALL(model_open)(NULL, &options, &model);
    double opened = now();
    if (status || CALL(model_run)(model, inputs, n_inputs, outputs, n_outputs)) {
        fprintf(stderr, "%s\n", CALL(model_last_error)());
        return 1;
    }
    double finished = now();
    printf("%.6f %.6f %.6f %zu\n", started, opened, finished, peak_bytes() - callers_bytes);
    CALL(model_close)(model);
    return 0;
}
