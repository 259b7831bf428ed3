#include "ports.h"

#include "../tensors.h"

#define VECTOR_BYTES 16 /* the widest load or store of a kernel */

/* All zero for an address that the driver does not know. */
typedef struct {
    CUcontext context; /* NULL for pools and virtual mappings, which belong to the device */
    unsigned type;
    int ordinal;
    CUdeviceptr start;
    size_t bytes;
} allocation;

static int look_up(const packager_device *device, CUdeviceptr address, allocation *found) {
    CUpointer_attribute attributes[] = {
        OUR_CU_POINTER_ATTRIBUTE_CONTEXT,        OUR_CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        OUR_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, OUR_CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        OUR_CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    };
    void *values[] = {&found->context, &found->type, &found->ordinal, &found->start, &found->bytes};
    *found = (allocation){.ordinal = device->ordinal};
    /* An old driver refuses the attributes that came after it. */
    int version = device->driver.version;
    unsigned count = version >= 11000 ? 5 : version >= 9020 ? 3 : 2;
    return CALL(&device->driver, cuPointerGetAttributes, count, attributes, values, address);
}

/* Its streams are not ordered with ours. */
static int wait_for_context(const packager_device *device, CUcontext context) {
    if (CALL(&device->driver, cuCtxPushCurrent, context)) return 1;
    return packager_device_leave(device, CALL(&device->driver, cuCtxSynchronize, ));
}

int packager_port_place(const packager_device *device, packager_port *port,
                        const packager_tensor *tensor) {
    const char *name = port->info->name;
    size_t bytes = port->info->bytes;
    port->address = port->staging;
    if (tensor->device == 0 || bytes == 0) return 0;

    /* A kernel that faults spoils the context for the whole process, so ask first. */
    CUdeviceptr address = (uintptr_t)tensor->data;
    allocation memory;
    if (look_up(device, address, &memory)) return 1;
    if (memory.type == 0)
        return packager_fail(NAMED " is marked as on the GPU, but CUDA does not know its address\n"
                             "  set device to 0 for host memory, and check that it is not freed",
                             port->role, name);
    bool is_on_gpu = memory.type == OUR_CU_MEMORYTYPE_DEVICE;
    if (is_on_gpu && memory.ordinal != device->ordinal)
        return packager_fail(NAMED " is on GPU %d, and the model on GPU %d\n"
                             "  move it, or open the model on that device",
                             port->role, name, memory.ordinal, device->ordinal);
    CUdeviceptr offset = address - memory.start;
    if (offset < memory.bytes && bytes > memory.bytes - offset)
        return packager_fail(NAMED " needs %zu bytes, and its allocation ends after %llu\n"
                             "  pass a larger buffer", port->role, name, bytes,
                             memory.bytes - offset);
    if (memory.context && memory.context != device->context)
        return wait_for_context(device, memory.context);
    if (is_on_gpu && address % VECTOR_BYTES == 0) port->address = address;
    return 0;
}

static bool is_staged(const packager_port *port) {
    return port->info->bytes > 0 && port->address == port->staging;
}

int packager_port_copy_in(const packager_device *device, const packager_port *port,
                          const packager_tensor *tensor) {
    const packager_driver *driver = &device->driver;
    size_t bytes = port->info->bytes;
    if (!is_staged(port)) return 0;
    if (tensor->device == 0)
        return CALL(driver, cuMemcpyHtoDAsync, port->staging, tensor->data, bytes, device->stream);
    return CALL(driver, cuMemcpyAsync, port->staging, (uintptr_t)tensor->data, bytes,
                device->stream);
}

int packager_port_copy_out(const packager_device *device, const packager_port *port,
                           const packager_tensor *tensor) {
    const packager_driver *driver = &device->driver;
    size_t bytes = port->info->bytes;
    if (!is_staged(port)) return 0;
    if (tensor->device == 0)
        return CALL(driver, cuMemcpyDtoHAsync, tensor->data, port->staging, bytes, device->stream);
    return CALL(driver, cuMemcpyAsync, (uintptr_t)tensor->data, port->staging, bytes,
                device->stream);
}
