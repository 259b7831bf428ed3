/* Brings a run's inputs to where kernels can read them, and its outputs back. */
#ifndef PACKAGER_CUDA_PORTS_H
#define PACKAGER_CUDA_PORTS_H

#include "device.h"

typedef struct {
    const char *role;
    const packager_tensor_info *info;
    CUdeviceptr staging; /* its room in the arena */
    CUdeviceptr address; /* what kernels use in this run: that, or the caller's own memory */
} packager_port;

/* Sets `address`. Refuses device memory that is not what the tensor says. */
int packager_port_place(const packager_device *device, packager_port *port,
                        const packager_tensor *tensor);

/* Each queues a copy, unless kernels use the tensor in place. */
int packager_port_copy_in(const packager_device *device, const packager_port *port,
                          const packager_tensor *tensor);
int packager_port_copy_out(const packager_device *device, const packager_port *port,
                           const packager_tensor *tensor);

#endif
