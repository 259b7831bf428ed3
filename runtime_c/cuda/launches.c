#include "launches.h"

#include <inttypes.h>
#include <stdlib.h>

#define EXTRA_PARAMETERS 2 /* the scratch and the status */
#define MOST_BLOCKS INT32_MAX

typedef struct {
    kernel_node kernel;
    CUdeviceptr *values; /* what kernel.kernelParams points at */
    CUgraphNode node;
    bool is_stale; /* the graph holds other values, or another grid */
    bool is_empty; /* this run's sizes leave it no blocks */
} bound_launch;

struct packager_launches {
    const packager_device *device;
    const packager_program *program;
    const packager_gpu_memory *memory;
    const packager_address *addresses; /* the program's, or those for this run's sizes */
    bool has_empty_launch;             /* which a graph cannot hold */
    CUmodule *modules;
    bound_launch *bound;
    CUdeviceptr *values; /* of all launches */
    void **parameters;   /* likewise */
    CUgraph graph;       /* kept, since its nodes name those of `replay` */
    CUgraphExec replay;  /* NULL if the driver has no graphs, or the program no kernels */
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
    bound_launch *bound = &all->bound[index];
    for (uint32_t i = 0; i < launch->n_arguments; i++) {
        CUdeviceptr value = resolve(all, first + i);
        bound->is_stale |= value != bound->values[i];
        bound->values[i] = value;
    }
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
        unsigned blocks = launch->blocks ? launch->blocks : 1; /* a ranged run sets its own */
        bound->kernel = (kernel_node){
            NULL, blocks, 1, 1, launch->threads, 1, 1, launch->shared_bytes,
            all->parameters + used, NULL,
        };
        for (uint32_t n = 0; n < launch->n_arguments + EXTRA_PARAMETERS; n++, used++)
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

static bool overlaps(const packager_launches *all) {
    const char *wish = getenv("PACKAGER_CUDA_PDL");
    return all->program->gpu->may_overlap && all->device->driver.has_edge_data &&
           !(wish && *wish == '0');
}

/* With a programmatic edge, the GPU sets a launch up while the one before it runs. */
static int add_node(const packager_driver *driver, CUgraph graph, const CUgraphNode *before,
                    bool is_programmatic, const kernel_node *kernel, CUgraphNode *node) {
    static const edge_data edge = {.from_port = OUR_CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                                   .type = OUR_CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    if (!before || !is_programmatic)
        return CALL(driver, cuGraphAddKernelNode, node, graph, before, before != NULL, kernel);
    return CALL(driver, cuGraphAddKernelNode, node, graph, NULL, 0, kernel) ||
           CALL(driver, cuGraphAddDependencies, graph, before, node, &edge, 1);
}

/* A chain, because steps reuse each other's memory. Built node by node, since capturing a stream
 * would forbid calls that the host program's other threads may be making. */
static int build_graph(packager_launches *all) {
    const packager_driver *driver = &all->device->driver;
    CUgraph graph;
    CUgraphExec replay;
    if (CALL(driver, cuGraphCreate, &graph, 0)) return 1;
    all->graph = graph;
    for (size_t i = 0; i < all->program->gpu->n_launches; i++) {
        bound_launch *bound = &all->bound[i];
        if (add_node(driver, graph, i ? &bound[-1].node : NULL, overlaps(all), &bound->kernel,
                     &bound->node))
            return 1;
        bound->is_stale = false;
    }
    if (CALL(driver, cuGraphInstantiate, &replay, graph, NULL, NULL, 0)) return 1;
    all->replay = replay;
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
    if (!all->modules || !all->bound || !all->values || !all->parameters)
        return packager_fail(NO_HOST_MEMORY);
    for (size_t i = 0; i < gpu->n_modules; i++)
        if (load_module(all, i)) return 1;
    return prepare_launches(all) || (device->driver.has_graphs && build_graph(all));
}

void packager_launches_destroy(packager_launches *all, bool has_context) {
    if (!all) return;
    const packager_driver *driver = &all->device->driver;
    if (has_context) {
        if (all->replay) driver->cuGraphExecDestroy(all->replay);
        if (all->graph) driver->cuGraphDestroy(all->graph);
        for (size_t i = 0; all->modules && i < all->program->gpu->n_modules; i++)
            if (all->modules[i]) driver->cuModuleUnload(all->modules[i]);
    }
    free(all->modules);
    free(all->bound);
    free(all->values);
    free(all->parameters);
    free(all);
}

int packager_launches_resize(packager_launches *all, const packager_sized *sized) {
    all->addresses = sized->program.addresses;
    all->has_empty_launch = false;
    for (size_t i = 0; i < all->program->gpu->n_launches; i++) {
        bound_launch *bound = &all->bound[i];
        int64_t blocks = sized->values[all->program->ranges->grids[i]];
        if (blocks > MOST_BLOCKS)
            return packager_fail("at these sizes a kernel needs %" PRId64 " blocks, and a GPU's "
                                 "grid has at most %d\n  pass smaller inputs", blocks, MOST_BLOCKS);
        bound->is_empty = blocks <= 0;
        all->has_empty_launch |= bound->is_empty;
        if (bound->is_empty) continue;
        bound->is_stale |= blocks != bound->kernel.gridDimX;
        bound->kernel.gridDimX = (unsigned)blocks;
    }
    return 0;
}

static int launch_alone(packager_launches *all, size_t index) {
    const kernel_node *kernel = &all->bound[index].kernel;
    if (all->bound[index].is_empty) return 0;
    bind_arguments(all, index);
    return CALL(&all->device->driver, cuLaunchKernel, kernel->func, kernel->gridDimX, 1, 1,
                kernel->blockDimX, 1, 1, kernel->sharedMemBytes, all->device->stream,
                kernel->kernelParams, NULL);
}

static int update_node(packager_launches *all, size_t index) {
    bound_launch *bound = &all->bound[index];
    bind_arguments(all, index);
    if (bound->is_stale && CALL(&all->device->driver, cuGraphExecKernelNodeSetParams, all->replay,
                                bound->node, &bound->kernel))
        return 1;
    bound->is_stale = false;
    return 0;
}

int packager_launches_queue(packager_launches *all, packager_steps steps) {
    const packager_gpu_program *gpu = all->program->gpu;
    bool is_whole = steps.first == 0 && steps.end >= all->program->n_steps;
    bool replays = all->replay && is_whole && !all->has_empty_launch;
    for (size_t i = 0; i < gpu->n_launches; i++) {
        if (gpu->launches[i].step < steps.first || gpu->launches[i].step >= steps.end) continue;
        if (replays ? update_node(all, i) : launch_alone(all, i)) return 1;
    }
    return replays && CALL(&all->device->driver, cuGraphLaunch, all->replay, all->device->stream);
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
