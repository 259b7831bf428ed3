/* One GPU, its primary context, and the stream that a model works in. */
#ifndef PACKAGER_CUDA_DEVICE_H
#define PACKAGER_CUDA_DEVICE_H

#include "driver.h"
#include "program.h"

typedef struct {
    packager_driver driver;
    int ordinal;
    CUdevice handle;
    char name[128];
    CUcontext context; /* NULL unless retained */
    CUstream stream;
} packager_device;

/* Retains the context, and leaves the thread's current one as it was. */
int packager_device_open(packager_device *device, const packager_program *program, int ordinal);

/* Also after a failed open. */
void packager_device_close(packager_device *device);

/* The calls below, and all others in the context, go between these two. `leave` passes on the
 * status of the work, or its own if that is 0. */
int packager_device_enter(const packager_device *device);
int packager_device_leave(const packager_device *device, int status);

/* `purpose` names the memory in a message. No bytes give the address 0. */
int packager_device_allocate(const packager_device *device, size_t bytes, const char *purpose,
                             CUdeviceptr *address);

/* Waits for the stream even after a failure, since queued copies use the caller's memory. */
int packager_device_finish(const packager_device *device, int status);

#endif
