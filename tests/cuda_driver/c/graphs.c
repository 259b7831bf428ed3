/* Graphs, made node by node or by capturing a stream, and the rules that hold during a capture. */
#include "driver.h"

enum { GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE };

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

result invalidate_capture(stream *on, result status, const char *why) {
    on->is_capture_invalid = true;
    return refuse(status, "a stream is being captured, which forbids %s", why);
}

result check_no_capture_forbids(void) {
    EACH(stream, each, STREAM) {
        if (!each->capture || each->capture_mode == RELAXED_MODE) continue;
        if (each->capture_mode == GLOBAL_MODE || pthread_equal(each->capturer, pthread_self()))
            return invalidate_capture(each, STREAM_CAPTURE_UNSUPPORTED, "this call");
    }
    return SUCCESS;
}

result capture(stream *on, work *added) {
    append(on->capture, added);
    return on->is_capture_invalid ? STREAM_CAPTURE_INVALIDATED : SUCCESS;
}

static result begin_capture(stream *on, int mode) {
    if ((uintptr_t)on <= 2)
        return refuse(STREAM_CAPTURE_UNSUPPORTED, "a default stream cannot be captured");
    TRY(resolve_stream(&on));
    REQUIRE(mode >= GLOBAL_MODE && mode <= RELAXED_MODE);
    if (on->capture) return refuse(ILLEGAL_STATE, "the stream is being captured already");
    on->capture = create(GRAPH, sizeof(graph), release_graph);
    on->is_capture_invalid = false;
    on->capture_mode = mode;
    on->capturer = pthread_self();
    return SUCCESS;
}
API(cuStreamBeginCapture, 10000, NEEDS_CONTEXT, (stream *on), (on)) { return begin_capture(on, GLOBAL_MODE); }
API(cuStreamBeginCapture_v2, 10010, NEEDS_CONTEXT, (stream *on, int mode), (on, mode)) { return begin_capture(on, mode); }

API(cuStreamEndCapture, 10000, NEEDS_CONTEXT, (stream *on, graph **captured), (on, captured)) {
    TRY(resolve_stream(&on));
    if (!on->capture) return refuse(ILLEGAL_STATE, "the stream is not being captured");
    if (on->capture_mode != RELAXED_MODE && !pthread_equal(on->capturer, pthread_self()))
        return refuse(STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
    *captured = on->capture;
    on->capture = NULL;
    if (!on->is_capture_invalid) return SUCCESS;
    destroy(*captured);
    *captured = NULL;
    return STREAM_CAPTURE_INVALIDATED;
}

API(cuStreamIsCapturing, 10000, NEEDS_CONTEXT, (stream *on, int *status), (on, status)) {
    TRY(resolve_stream(&on));
    *status = on->capture ? 1 + on->is_capture_invalid : 0;
    return SUCCESS;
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

API(cuGraphExecKernelNodeSetParams, 10010, NEEDS_CONTEXT, (graph *changed, work *node, const launch *asked), (changed, node, asked)) {
    TRY(check_handle(changed, GRAPH_EXEC));
    bool is_live = false;
    EACH(graph, source, GRAPH)
        for (work *each = source->first; each; each = each->next) is_live |= each == node;
    work **place = &changed->first, *fresh;
    while (*place && (*place)->node != node) place = &(*place)->next;
    if (!is_live || !*place || (*place)->type != LAUNCH)
        return refuse(INVALID_VALUE, "the node is not a kernel of the graph that this was made from");
    TRY(prepare_launch(asked, &fresh));
    fresh->node = node;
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
API(cuGraphInstantiateWithFlags, 11040, NEEDS_CONTEXT, (graph **made, graph *source, uint64_t flags), (made, source, flags)) {
    return instantiate(made, source);
}

API(cuGraphLaunch, 10000, NEEDS_CONTEXT, (graph *launched, stream *on), (launched, on)) {
    TRY(check_handle(launched, GRAPH_EXEC));
    TRY(resolve_stream(&on));
    if (on->capture) return invalidate_capture(on, STREAM_CAPTURE_UNSUPPORTED, "launching a graph");
    for (work *each = launched->first; each; each = each->next)
        if (each->type == LAUNCH) TRY(check_function(each->launch.function));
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
