/* Graphs of kernels, made node by node. */
#include "driver.h"

typedef struct graph {
    object object;
    work *first, *last;
} graph;

static work *duplicate(const work *original) {
    size_t size = sizeof *original + original->data_size;
    return memcpy(zeroed(size), original, size);
}

static void append(graph *to, work *added) {
    added->next = NULL;
    *(to->first ? &to->last->next : &to->first) = added;
    to->last = added;
}

static void release_graph(object *gone) {
    for (work *each = ((graph *)gone)->first, *next; each; each = next) {
        next = each->next;
        free(each);
    }
}

API(cuGraphCreate, 10000, NEEDS_INIT, (graph **made, unsigned flags), (made, flags)) {
    REQUIRE(made && flags == 0);
    *made = create(GRAPH, sizeof **made, release_graph);
    return SUCCESS;
}

/* A node goes right after the last that it depends on, ahead of any other, so that a dependency
   which was left out shows. */
API(cuGraphAddKernelNode, 10000, NEEDS_CONTEXT, (work **node, graph *to, work *const *needed, size_t count, const launch *asked),
    (node, to, needed, count, asked)) {
    TRY(check_handle(to, GRAPH));
    REQUIRE(node && asked && (needed || !count));
    work **place = &to->first;
    size_t found = 0;
    for (work *each = to->first; each; each = each->next)
        for (size_t i = 0; i < count; i++)
            if (needed[i] == each) place = &each->next, found++;
    if (found != count) return refuse(INVALID_VALUE, "a dependency is not a node of this graph");
    work *added;
    TRY(prepare_launch(asked, &added));
    added->next = *place;
    *node = *place = added;
    if (!added->next) to->last = added;
    return SUCCESS;
}

typedef struct {
    unsigned char from_port, to_port, type, reserved[5];
} edge_data;

/* Only for one edge, to a node that has no other. */
API(cuGraphAddDependencies_v2, 12030, NEEDS_INIT, (graph *in, work *const *from, work *const *to, const edge_data *edge, size_t count),
    (in, from, to, edge, count)) {
    static const edge_data FULL, PROGRAMMATIC = {.from_port = 1, .type = 1};
    TRY(check_handle(in, GRAPH));
    REQUIRE(count == 1 && from && to && *from != *to);
    bool is_programmatic = edge && !memcmp(edge, &PROGRAMMATIC, sizeof *edge);
    REQUIRE(!edge || is_programmatic || !memcmp(edge, &FULL, sizeof *edge));
    work *source = in->first, **place = &in->first;
    while (source && source != *from) source = source->next;
    while (*place && *place != *to) place = &(*place)->next;
    if (!source || !*place) return refuse(INVALID_VALUE, "an end of the edge is not a node of this graph");
    work *moved = *place;
    *place = moved->next;
    moved->next = source->next;
    source->next = moved;
    moved->is_programmatic = is_programmatic;
    for (in->last = moved; in->last->next;) in->last = in->last->next;
    return SUCCESS;
}

API(cuGraphExecKernelNodeSetParams, 10010, NEEDS_CONTEXT, (graph *changed, work *node, const launch *asked), (changed, node, asked)) {
    TRY(check_handle(changed, GRAPH_EXEC));
    bool is_live = false;
    EACH(graph, source, GRAPH)
        for (work *each = source->first; each; each = each->next) is_live |= each == node;
    work **place = &changed->first, *fresh;
    while (*place && (*place)->node != node) place = &(*place)->next;
    if (!is_live || !*place)
        return refuse(INVALID_VALUE, "the node is not a kernel of the graph that this was made from");
    TRY(prepare_launch(asked, &fresh));
    fresh->node = node;
    fresh->is_programmatic = (*place)->is_programmatic;
    fresh->next = (*place)->next;
    free(*place);
    *place = fresh;
    if (!fresh->next) changed->last = fresh;
    return SUCCESS;
}

static result instantiate(graph **made, graph *source) {
    TRY(check_handle(source, GRAPH));
    *made = create(GRAPH_EXEC, sizeof **made, release_graph);
    for (work *each = source->first; each; each = each->next) {
        append(*made, duplicate(each));
        (*made)->last->node = each;
    }
    return SUCCESS;
}
#define INSTANTIATE_WITH_LOG(name, since)                                                          \
    API(name, since, NEEDS_CONTEXT, (graph **made, graph *source, void **culprit, char *log, size_t size), \
        (made, source, culprit, log, size)) {                                                      \
        if (log && size) *log = 0;                                                                 \
        return instantiate(made, source);                                                          \
    }
INSTANTIATE_WITH_LOG(cuGraphInstantiate, 10000)
INSTANTIATE_WITH_LOG(cuGraphInstantiate_v2, 11000)

API(cuGraphLaunch, 10000, NEEDS_CONTEXT, (graph *launched, stream *on), (launched, on)) {
    TRY(check_handle(launched, GRAPH_EXEC));
    TRY(resolve_stream(&on));
    for (work *each = launched->first; each; each = each->next) TRY(check_function(each->launch.function));
    for (work *each = launched->first; each; each = each->next) TRY(submit(on, duplicate(each)));
    return SUCCESS;
}

static result destroy_graph(graph *doomed, kind of_kind) {
    TRY(check_handle(doomed, of_kind));
    destroy(doomed);
    return SUCCESS;
}
API(cuGraphDestroy, 10000, NEEDS_INIT, (graph *doomed), (doomed)) { return destroy_graph(doomed, GRAPH); }
API(cuGraphExecDestroy, 10000, NEEDS_INIT, (graph *doomed), (doomed)) { return destroy_graph(doomed, GRAPH_EXEC); }
