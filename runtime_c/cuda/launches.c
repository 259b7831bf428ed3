#include "launches.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "graph.h"

#define EXTRA_PARAMETERS 2 /* the scratch and the status */
#define MOST_BLOCKS INT32_MAX

struct packager_launches {
    const packager_device *device;
    const packager_program *program;
    const packager_gpu_memory *memory;
    const packager_address *addresses; /* the program's, or those for this run's sizes */
    char *has_work;                    /* '1' or '0' for each launch, at this run's sizes */
    CUmodule *modules;
    bound_launch *bound;
    CUdeviceptr *values; /* of all launches */
    void **parameters;   /* likewise */
    packager_graph *graphs;
    size_t n_graphs; /* none if the driver has no graphs */
};

static CUdeviceptr resolve(const packager_launches *all, const packager_address *address) {
    const packager_gpu_memory *memory = all->memory;
    switch (address->region) {
    case PACKAGER_ARENA:
        return memory->arena + address->offset;
    case PACKAGER_PARAMS:
        return memory->params + address->offset;
    case PACKAGER_SIZES:
        return memory->sizes;
    case PACKAGER_STATE:
    case PACKAGER_NEXT_STATE:
        return memory->state + packager_state_offset(memory->carried, all->program, address);
    case PACKAGER_INPUT:
        return memory->ports[address->index].address + address->offset;
    default:
        return memory->ports[all->program->n_inputs + address->index].address + address->offset;
    }
}

static void bind_arguments(packager_launches *all, size_t index) {
    const packager_program *program = all->program;
    const packager_launch *launch = &program->gpu->launches[index];
    const packager_address *first = &all->addresses[program->steps[launch->step].first_argument];
    for (uint32_t i = 0; i < launch->n_arguments; i++)
        all->bound[index].values[i] = resolve(all, first + i);
}

static int load_module(packager_launches *all, size_t index) {
    const packager_driver *driver = &all->device->driver;
    char log[1024] = "";
    CUjit_option options[] = {OUR_CU_JIT_ERROR_LOG_BUFFER, OUR_CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)(sizeof log - 1)};
    CUmodule module;
    CUresult result = driver->cuModuleLoadDataEx(&module, all->program->gpu->modules[index], 2,
                                                 options, values);
    if (result == 0) all->modules[index] = module;
    if (result != OUR_CUDA_ERROR_INVALID_PTX)
        return packager_driver_check(driver, "cuModuleLoadDataEx", result);
    return packager_fail("the driver cannot compile the model's PTX for %s\n"
                         "  update the driver, and if that does not help, report what it said: %s",
                         all->device->name, log);
}

static int allow_shared_memory(const packager_device *device, const kernel_node *kernel) {
    if (kernel->sharedMemBytes == 0) return 0;
    CUresult result = device->driver.cuFuncSetAttribute(
        kernel->func, OUR_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)kernel->sharedMemBytes);
    if (result != OUR_CUDA_ERROR_INVALID_VALUE)
        return packager_driver_check(&device->driver, "cuFuncSetAttribute", result);
    return packager_fail("a kernel needs %u bytes of shared memory, and %s has fewer\n"
                         "  build it again with --target cuda", kernel->sharedMemBytes, device->name);
}

static int prepare_launches(packager_launches *all) {
    const packager_gpu_program *gpu = all->program->gpu;
    size_t used = 0;
    for (size_t i = 0; i < gpu->n_launches; i++) {
        const packager_launch *launch = &gpu->launches[i];
        bound_launch *bound = &all->bound[i];
        bound->values = all->values + used;
        bound->n_values = launch->n_arguments + EXTRA_PARAMETERS;
        all->has_work[i] = '1';
        unsigned blocks = launch->blocks ? launch->blocks : 1; /* a ranged run sets its own */
        bound->kernel = (kernel_node){
            NULL, blocks, 1, 1, launch->threads, 1, 1, launch->shared_bytes,
            all->parameters + used, NULL,
        };
        for (size_t n = 0; n < bound->n_values; n++, used++)
            all->parameters[used] = &all->values[used];
        bind_arguments(all, i);
        bound->values[launch->n_arguments] = all->memory->scratch;
        bound->values[launch->n_arguments + 1] =
            all->memory->statuses + launch->step * sizeof(int32_t);
        if (CALL(&all->device->driver, cuModuleGetFunction, &bound->kernel.func,
                 all->modules[launch->module], launch->entry) ||
            allow_shared_memory(all->device, &bound->kernel))
            return 1;
    }
    return 0;
}

int packager_launches_create(const packager_device *device, const packager_program *program,
                             const packager_gpu_memory *memory, packager_launches **launches) {
    const packager_gpu_program *gpu = program->gpu;
    packager_launches *all = *launches = calloc(1, sizeof *all);
    if (!all) return packager_fail(NO_HOST_MEMORY);
    *all = (packager_launches){.device = device, .program = program, .memory = memory};
    all->addresses = program->addresses;
    if (gpu->n_launches == 0) return 0;

    size_t n_values = 0;
    for (size_t i = 0; i < gpu->n_launches; i++)
        n_values += gpu->launches[i].n_arguments + EXTRA_PARAMETERS;
    all->modules = calloc(gpu->n_modules, sizeof *all->modules);
    all->bound = calloc(gpu->n_launches, sizeof *all->bound);
    all->values = calloc(n_values, sizeof *all->values);
    all->parameters = calloc(n_values, sizeof *all->parameters);
    all->has_work = calloc(gpu->n_launches, 1);
    all->graphs = calloc(gpu->n_graphs + 1, sizeof *all->graphs);
    if (!all->modules || !all->bound || !all->values || !all->parameters || !all->has_work ||
        !all->graphs)
        return packager_fail(NO_HOST_MEMORY);
    for (size_t i = 0; i < gpu->n_modules; i++)
        if (load_module(all, i)) return 1;
    if (prepare_launches(all)) return 1;
    for (size_t i = 0; device->driver.has_graphs && i < gpu->n_graphs; i++)
        if (packager_graph_create(&all->graphs[all->n_graphs++], device, gpu, gpu->graphs[i],
                                  all->bound))
            return 1;
    return 0;
}

void packager_launches_destroy(packager_launches *all, bool has_context) {
    if (!all) return;
    const packager_driver *driver = &all->device->driver;
    for (size_t i = 0; i < all->n_graphs; i++)
        packager_graph_destroy(&all->graphs[i], all->device, has_context);
    for (size_t i = 0; has_context && all->modules && i < all->program->gpu->n_modules; i++)
        if (all->modules[i]) driver->cuModuleUnload(all->modules[i]);
    free(all->graphs);
    free(all->has_work);
    free(all->modules);
    free(all->bound);
    free(all->values);
    free(all->parameters);
    free(all);
}

int packager_launches_resize(packager_launches *all, const packager_sized *sized) {
    all->addresses = sized->program.addresses;
    for (size_t i = 0; i < all->program->gpu->n_launches; i++) {
        int64_t blocks = sized->values[all->program->ranges->grids[i]];
        if (blocks > MOST_BLOCKS)
            return packager_fail("at these sizes a kernel needs %" PRId64 " blocks, and a GPU's "
                                 "grid has at most %d\n  pass smaller inputs", blocks, MOST_BLOCKS);
        all->has_work[i] = blocks > 0 ? '1' : '0';
        if (blocks > 0) all->bound[i].kernel.gridDimX = (unsigned)blocks;
    }
    return 0;
}

static int launch_alone(packager_launches *all, size_t index) {
    const kernel_node *kernel = &all->bound[index].kernel;
    if (all->has_work[index] != '1') return 0;
    return CALL(&all->device->driver, cuLaunchKernel, kernel->func, kernel->gridDimX, 1, 1,
                kernel->blockDimX, 1, 1, kernel->sharedMemBytes, all->device->stream,
                kernel->kernelParams, NULL);
}

int packager_launches_queue(packager_launches *all, packager_steps steps) {
    const packager_gpu_program *gpu = all->program->gpu;
    for (size_t i = 0; i < gpu->n_launches; i++)
        if (all->has_work[i] == '1') bind_arguments(all, i);
    bool is_whole = steps.first == 0 && steps.end >= all->program->n_steps;
    for (size_t i = 0; is_whole && i < all->n_graphs; i++)
        if (!memcmp(all->graphs[i].members, all->has_work, gpu->n_launches))
            return packager_graph_queue(&all->graphs[i], all->device, all->bound);
    for (size_t i = 0; i < gpu->n_launches; i++) {
        size_t step = gpu->launches[i].step;
        if (step >= steps.first && step < steps.end && launch_alone(all, i)) return 1;
    }
    return 0;
}

/* Event n comes before step n, and there is one more after the last. */
static int launch_between(packager_launches *all, const CUevent *events) {
    const packager_gpu_program *gpu = all->program->gpu;
    size_t next = 0;
    /* An untimed run lets the host get ahead, so that the GPU need not wait for each launch. */
    if (packager_launches_queue(all, ALL_STEPS)) return 1;
    for (size_t step = 0; step <= all->program->n_steps; step++) {
        if (CALL(&all->device->driver, cuEventRecord, events[step], all->device->stream)) return 1;
        for (; next < gpu->n_launches && gpu->launches[next].step == step; next++)
            if (launch_alone(all, next)) return 1;
    }
    return 0;
}

int packager_launches_time(packager_launches *all, double *seconds) {
    const packager_driver *driver = &all->device->driver;
    size_t n_steps = all->program->n_steps, made = 0;
    CUevent *events = calloc(n_steps + 1, sizeof *events);
    if (!events) return packager_fail(NO_HOST_MEMORY);
    while (made <= n_steps && !CALL(driver, cuEventCreate, &events[made], 0)) made++;
    int status = made <= n_steps || packager_device_finish(all->device, launch_between(all, events));
    for (size_t i = 0; i < n_steps && status == 0; i++) {
        float milliseconds = 0;
        status = CALL(driver, cuEventElapsedTime, &milliseconds, events[i], events[i + 1]);
        seconds[i] = milliseconds * 1e-3;
    }
    while (made > 0) driver->cuEventDestroy(events[--made]);
    free(events);
    return status;
}
