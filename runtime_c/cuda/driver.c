#include "driver.h"

#include <dlfcn.h>
#include <string.h>

#define LIBRARY "libcuda.so.1"
#define INSTALL_DRIVER "install NVIDIA's driver; in a container, start it with --gpus all"

static const char *remedy(CUresult result) {
    switch (result) {
    case OUR_CUDA_ERROR_OUT_OF_MEMORY:
        return "free some of the GPU's memory, or build for smaller inputs";
    case OUR_CUDA_ERROR_NOT_INITIALIZED:
        return "CUDA cannot be used in a child that was forked after its parent used it";
    case OUR_CUDA_ERROR_STUB_LIBRARY:
        return "take the toolkit's stubs off the library path, and " INSTALL_DRIVER;
    case OUR_CUDA_ERROR_JIT_COMPILER_NOT_FOUND:
        return "install the whole driver, with libnvidia-ptxjitcompiler.so";
    case OUR_CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        return "update the driver, or build with --target cuda";
    case OUR_CUDA_ERROR_JIT_COMPILATION_DISABLED:
        return "unset CUDA_DISABLE_PTX_JIT";
    case OUR_CUDA_ERROR_INVALID_HANDLE:
        return "a stream must be alive and of the primary context, as after pycuda.autoprimaryctx";
    case OUR_CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
        return "restart the machine if its driver has just been updated";
    default:
        return "check the GPU with nvidia-smi; after a fault in any kernel, start a new process";
    }
}

int packager_driver_check(const packager_driver *driver, const char *function, CUresult result) {
    if (result == 0) return 0;
    const char *name = NULL, *text = NULL;
    driver->cuGetErrorName(result, &name);
    driver->cuGetErrorString(result, &text);
    return packager_fail("%s failed: %s (%s, %d)\n  %s", function, text ? text : "no reason given",
                         name ? name : "unknown error", (int)result, remedy(result));
}

static int find(const packager_driver *driver, const char *symbol, void *member) {
    void *address = dlsym(driver->library, symbol);
    memcpy(member, &address, sizeof address);
    if (address) return 0;
    return packager_fail(LIBRARY " has no %s, so it is too old or not NVIDIA's\n"
                         "  update the driver", symbol);
}

static int find_versioned(const packager_driver *driver, const char *name, const char *suffix,
                          void *member) {
    char symbol[64];
    return find(driver, strcat(strcpy(symbol, name), suffix), member);
}

static int find_functions(packager_driver *driver) {
#define V1 ""
#define V2 "_v2"
#define SINCE_11 (driver->version >= 11000 ? V2 : V1)
#define FIND(name, suffix, ...) \
    if (find_versioned(driver, #name, suffix, &driver->name)) return 1;
    DRIVER_FUNCTIONS(FIND)
    driver->has_graphs = driver->version >= 10010;
    if (!driver->has_graphs) return 0;
    GRAPH_FUNCTIONS(FIND)
    driver->has_edge_data = driver->version >= 12030;
    if (!driver->has_edge_data) return 0;
    EDGE_FUNCTIONS(FIND)
    return 0;
}

int packager_driver_open(packager_driver *driver, int oldest) {
    /* The driver starts threads of its own, so its code must stay after our dlclose. */
    driver->library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!driver->library)
        return packager_fail("this model needs NVIDIA's driver, which cannot be loaded: %s\n"
                             "  " INSTALL_DRIVER, packager_escape(dlerror()).text);
    if (find(driver, "cuGetErrorName", &driver->cuGetErrorName) ||
        find(driver, "cuGetErrorString", &driver->cuGetErrorString) ||
        find(driver, "cuDriverGetVersion", &driver->cuDriverGetVersion) ||
        CALL(driver, cuDriverGetVersion, &driver->version))
        return 1;
    if (driver->version < oldest)
        return packager_fail("NVIDIA's driver is too old: it is for CUDA %d.%d, and this model "
                             "needs %d.%d\n  update the driver%s",
                             driver->version / 1000, driver->version % 1000 / 10, oldest / 1000,
                             oldest % 1000 / 10,
                             oldest > 9000 ? ", or build with --target cuda" : "");
    if (find_functions(driver)) return 1;
    CUresult started = driver->cuInit(0);
    int count = 0;
    if (started != OUR_CUDA_ERROR_NO_DEVICE &&
        (packager_driver_check(driver, "cuInit", started) ||
         CALL(driver, cuDeviceGetCount, &count)))
        return 1;
    driver->n_devices = count;
    if (count > 0) return 0;
    return packager_fail("no CUDA device: NVIDIA's driver finds no GPU\n"
                         "  check nvidia-smi and CUDA_VISIBLE_DEVICES, or build for the CPU");
}

void packager_driver_close(packager_driver *driver) {
    if (driver->library) dlclose(driver->library);
}
