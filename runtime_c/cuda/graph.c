#include "graph.h"

#include <stdlib.h>
#include <string.h>

static bool overlaps(const packager_driver *driver, const packager_gpu_program *program) {
    const char *wish = getenv("PACKAGER_CUDA_PDL");
    return program->may_overlap && driver->has_edge_data && !(wish && *wish == '0');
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

static void remember(const bound_launch *launch, unsigned *blocks, CUdeviceptr *values) {
    *blocks = launch->kernel.gridDimX;
    memcpy(values, launch->values, launch->n_values * sizeof *values);
}

/* A chain, because steps reuse each other's memory. Built node by node, since capturing a stream
 * would forbid calls that the host program's other threads may be making. */
int packager_graph_create(packager_graph *graph, const packager_device *device,
                          const packager_gpu_program *program, const char *members,
                          const bound_launch *launches) {
    const packager_driver *driver = &device->driver;
    size_t count = program->n_launches, n_values = 0;
    for (size_t i = 0; i < count; i++) n_values += launches[i].n_values;
    graph->members = members;
    graph->n_launches = count;
    graph->nodes = calloc(count, sizeof *graph->nodes);
    graph->blocks = calloc(count, sizeof *graph->blocks);
    graph->values = calloc(n_values, sizeof *graph->values);
    if (!graph->nodes || !graph->blocks || !graph->values) return packager_fail(NO_HOST_MEMORY);

    CUgraph made;
    if (CALL(driver, cuGraphCreate, &made, 0)) return 1;
    graph->graph = made;
    const bool is_programmatic = overlaps(driver, program);
    const CUgraphNode *before = NULL;
    CUdeviceptr *values = graph->values;
    for (size_t i = 0; i < count; values += launches[i++].n_values) {
        if (members[i] != '1') continue;
        if (add_node(driver, made, before, is_programmatic, &launches[i].kernel, &graph->nodes[i]))
            return 1;
        remember(&launches[i], &graph->blocks[i], values);
        before = &graph->nodes[i];
    }
    CUgraphExec replay;
    if (CALL(driver, cuGraphInstantiate, &replay, made, NULL, NULL, 0)) return 1;
    graph->replay = replay;
    return 0;
}

void packager_graph_destroy(packager_graph *graph, const packager_device *device, bool has_context) {
    if (has_context && graph->replay) device->driver.cuGraphExecDestroy(graph->replay);
    if (has_context && graph->graph) device->driver.cuGraphDestroy(graph->graph);
    free(graph->nodes);
    free(graph->blocks);
    free(graph->values);
}

int packager_graph_queue(packager_graph *graph, const packager_device *device,
                         const bound_launch *launches) {
    CUdeviceptr *values = graph->values;
    for (size_t i = 0; i < graph->n_launches; values += launches[i++].n_values) {
        const bound_launch *launch = &launches[i];
        if (graph->members[i] != '1') continue;
        if (graph->blocks[i] == launch->kernel.gridDimX &&
            !memcmp(values, launch->values, launch->n_values * sizeof *values))
            continue;
        graph->blocks[i] = 0;
        if (CALL(&device->driver, cuGraphExecKernelNodeSetParams, graph->replay, graph->nodes[i],
                 &launch->kernel))
            return 1;
        remember(launch, &graph->blocks[i], values);
    }
    return CALL(&device->driver, cuGraphLaunch, graph->replay, device->stream);
}
