#include "device.h"

static int choose_gpu(packager_device *device, const packager_program *program) {
    const packager_driver *driver = &device->driver;
    if (device->ordinal < 0 || device->ordinal >= driver->n_devices)
        return packager_fail("there is no CUDA device %d: this process sees %d GPU%s\n"
                             "  choose a device from 0 to %d", device->ordinal, driver->n_devices,
                             driver->n_devices == 1 ? "" : "s", driver->n_devices - 1);
    int major, minor, needed = program->gpu->capability;
    if (CALL(driver, cuDeviceGet, &device->handle, device->ordinal) ||
        CALL(driver, cuDeviceGetName, device->name, sizeof device->name - 1, device->handle) ||
        CALL(driver, cuDeviceGetAttribute, &major, OUR_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
             device->handle) ||
        CALL(driver, cuDeviceGetAttribute, &minor, OUR_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
             device->handle))
        return 1;
    int capability = major * 10 + minor;
    if (capability >= needed) return 0;
    return packager_fail("the GPU is too old: %s is sm_%d, and a model built for %s needs sm_%d\n"
                         "  %s", device->name, capability, program->target, needed,
                         capability >= 61 ? "build it again with --target cuda"
                                          : "choose another device, or build for the CPU");
}

int packager_device_open(packager_device *device, const packager_program *program, int ordinal) {
    packager_driver *driver = &device->driver;
    CUcontext context;
    device->ordinal = ordinal;
    if (packager_driver_open(driver, program->gpu->driver) || choose_gpu(device, program) ||
        CALL(driver, cuDevicePrimaryCtxRetain, &context, device->handle))
        return 1;
    device->context = context;
    return 0;
}

void packager_device_close(packager_device *device) {
    packager_driver *driver = &device->driver;
    if (device->context) driver->cuDevicePrimaryCtxRelease(device->handle);
    packager_driver_close(driver);
}

int packager_device_enter(const packager_device *device) {
    return CALL(&device->driver, cuCtxPushCurrent, device->context);
}

int packager_device_leave(const packager_device *device, int status) {
    CUcontext popped;
    CUresult result = device->driver.cuCtxPopCurrent(&popped);
    return status ? status : packager_driver_check(&device->driver, "cuCtxPopCurrent", result);
}

int packager_device_allocate(const packager_device *device, size_t bytes, const char *purpose,
                             CUdeviceptr *address) {
    *address = 0;
    if (bytes == 0) return 0;
    CUresult result = device->driver.cuMemAlloc(address, bytes);
    if (result != 0) *address = 0;
    if (result != OUR_CUDA_ERROR_OUT_OF_MEMORY)
        return packager_driver_check(&device->driver, "cuMemAlloc", result);
    return packager_fail("%s is out of memory: cannot allocate %zu bytes for the model's %s\n"
                         "  free some of it, or build with --precision fp16 or for smaller inputs",
                         device->name, bytes, purpose);
}

int packager_device_finish(const packager_device *device, int status) {
    CUresult result = device->driver.cuStreamSynchronize(device->stream);
    return status ? status : packager_driver_check(&device->driver, "cuStreamSynchronize", result);
}
