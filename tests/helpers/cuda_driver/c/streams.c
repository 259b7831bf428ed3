/* Streams and events. Work runs as late as it may: only when something waits for it. So a missing
   synchronisation gives stale results every time, where a GPU would give them now and then. */
#include <time.h>

#include "driver.h"

typedef struct event {
    object object;
    bool has_timing;
    stream *stream; /* of the latest record, while that is waiting */
    uint64_t turn;  /* of the latest record; 0 if there was none */
    double milliseconds;
} event;

static uint64_t turns;
/* The GPU's clock runs only while it works, and does not count what other processes take. */
static double clock_milliseconds;

static double thread_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
}

work *new_work(int type, size_t data_size) {
    work *made = zeroed(sizeof *made + data_size);
    made->type = type;
    made->data_size = data_size;
    return made;
}

static bool is_legacy(const stream *on) { return on == &on->object.context->legacy; }
static void finish(stream *on, uint64_t turn);

/* The legacy stream and the blocking ones wait for each other's earlier work. */
static void finish_implied(stream *on, uint64_t turn) {
    context *owner = on->object.context;
    if (on->is_blocking) finish(&owner->legacy, turn);
    if (!is_legacy(on)) return;
    EACH(stream, each, STREAM)
        if (each->object.context == owner && each->is_blocking) finish(each, turn);
}

static void perform(context *owner, const work *next) {
    if (next->type == WAIT) {
        if (next->awaited) finish(next->awaited, next->awaited_turn);
    } else if (next->type == RECORD) {
        if (!next->event || next->event->turn != next->turn) return;
        next->event->milliseconds = clock_milliseconds;
        next->event->stream = NULL;
    } else if (!owner->fault) {
        double start = thread_milliseconds();
        owner->fault = next->type == LAUNCH ? run_node(next) : perform_transfer(next);
        clock_milliseconds += thread_milliseconds() - start;
    }
}

static void finish(stream *on, uint64_t turn) {
    while (on->first && on->first->turn <= turn) {
        work *next = on->first;
        finish_implied(on, next->turn - 1);
        on->first = next->next;
        perform(on->object.context, next);
        free(next);
    }
}

void finish_context(context *owner) {
    EACH(stream, each, STREAM)
        if (each->object.context == owner) finish(each, turns);
    finish(&owner->legacy, turns);
}

/* NULL and CU_STREAM_LEGACY name the legacy stream. CU_STREAM_PER_THREAD is taken for it too,
   which orders more work than a GPU would. */
static result find_stream(stream **on) {
    if ((uintptr_t)*on > 2) return check_handle(*on, STREAM);
    if (!current_context()) return refuse(INVALID_CONTEXT, "this thread has no current context");
    *on = &current_context()->legacy;
    return SUCCESS;
}

result resolve_stream(stream **on) {
    TRY(find_stream(on));
    if ((*on)->object.context != current_context())
        return refuse(INVALID_HANDLE, "the stream belongs to another context");
    return SUCCESS;
}

result submit(stream *on, work *added) {
    added->turn = ++turns;
    added->next = NULL;
    *(on->first ? &on->last->next : &on->first) = added;
    on->last = added;
    return SUCCESS;
}

result synchronize(stream *on) {
    if (is_legacy(on)) finish_implied(on, turns);
    finish(on, turns);
    return on->object.context->fault;
}

static void forget_in(stream *on, const void *gone) {
    for (work *each = on->first; each; each = each->next) {
        if (each->awaited == gone) each->awaited = NULL;
        if (each->event == gone) each->event = NULL;
    }
}

static void forget(object *gone) {
    forget_in(&gone->context->legacy, gone);
    EACH(stream, each, STREAM) forget_in(each, gone);
}

static void release_stream(object *gone) {
    finish((stream *)gone, turns);
    forget(gone);
}

API(cuStreamCreate, 0, NEEDS_CONTEXT, (stream **made, unsigned flags), (made, flags)) {
    REQUIRE(made && flags <= 1);
    *made = create(STREAM, sizeof **made, release_stream);
    (*made)->is_blocking = !flags;
    return SUCCESS;
}

API(cuStreamDestroy_v2, 0, NEEDS_INIT, (stream *doomed), (doomed)) {
    TRY(check_handle(doomed, STREAM));
    destroy(doomed);
    return SUCCESS;
}

API(cuStreamGetCtx, 9020, NEEDS_INIT, (stream *on, context **owner), (on, owner)) {
    TRY(find_stream(&on));
    *owner = on->object.context;
    return SUCCESS;
}

API(cuStreamSynchronize, 0, NEEDS_INIT, (stream *on), (on)) {
    TRY(find_stream(&on));
    return synchronize(on);
}

/* A query finds waiting work unfinished, and lets it run, so that polling ends. */
API(cuStreamQuery, 0, NEEDS_INIT, (stream *on), (on)) {
    TRY(find_stream(&on));
    bool was_busy = on->first;
    TRY(synchronize(on));
    return was_busy ? NOT_READY : SUCCESS;
}

API(cuEventCreate, 0, NEEDS_CONTEXT, (event **made, unsigned flags), (made, flags)) {
    REQUIRE(made && flags < 8);
    *made = create(EVENT, sizeof **made, forget);
    (*made)->has_timing = !(flags & 2);
    return SUCCESS;
}

API(cuEventDestroy_v2, 0, NEEDS_INIT, (event *doomed), (doomed)) {
    TRY(check_handle(doomed, EVENT));
    destroy(doomed);
    return SUCCESS;
}

static result check_event_use(event *used, stream **on) {
    TRY(check_handle(used, EVENT));
    TRY(resolve_stream(on));
    if (used->object.context != current_context())
        return refuse(INVALID_HANDLE, "the event belongs to another context");
    return SUCCESS;
}

API(cuEventRecord, 0, NEEDS_CONTEXT, (event *recorded, stream *on), (recorded, on)) {
    TRY(check_event_use(recorded, &on));
    work *record = new_work(RECORD, 0);
    record->event = recorded;
    TRY(submit(on, record));
    recorded->stream = on;
    recorded->turn = record->turn;
    return SUCCESS;
}

API(cuStreamWaitEvent, 0, NEEDS_CONTEXT, (stream *on, event *awaited, unsigned flags), (on, awaited, flags)) {
    TRY(check_event_use(awaited, &on));
    work *wait = new_work(WAIT, 0);
    wait->awaited = awaited->stream;
    wait->awaited_turn = awaited->turn;
    return submit(on, wait);
}

static result wait_for(event *awaited, result if_it_was_waiting) {
    TRY(check_handle(awaited, EVENT));
    bool was_waiting = awaited->stream;
    if (was_waiting) finish(awaited->stream, awaited->turn);
    TRY(awaited->object.context->fault);
    return was_waiting ? if_it_was_waiting : SUCCESS;
}
API(cuEventSynchronize, 0, NEEDS_INIT, (event *awaited), (awaited)) { return wait_for(awaited, SUCCESS); }
API(cuEventQuery, 0, NEEDS_INIT, (event *awaited), (awaited)) { return wait_for(awaited, NOT_READY); }

static result elapsed(float *milliseconds, event *start, event *end) {
    TRY(check_handle(start, EVENT));
    TRY(check_handle(end, EVENT));
    if (!start->turn || !end->turn || !start->has_timing || !end->has_timing)
        return refuse(INVALID_HANDLE, "both events must be recorded, with timing");
    if (start->stream || end->stream) return NOT_READY;
    *milliseconds = end->milliseconds - start->milliseconds;
    return SUCCESS;
}
API(cuEventElapsedTime, 0, NEEDS_INIT, (float *time, event *start, event *end), (time, start, end)) { return elapsed(time, start, end); }
API(cuEventElapsedTime_v2, 12080, NEEDS_INIT, (float *time, event *start, event *end), (time, start, end)) { return elapsed(time, start, end); }
