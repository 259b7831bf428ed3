/* Checks each memory access of a kernel, and returns where its bytes are. */
#include "threads.h"

enum { MAX_SHARED_BYTES = 228 << 10 };
static const char *const VERBS[] = {"read", "write", "atomic update"};

/* The latest write and the first read, since the block's last barrier, of one word. */
typedef struct {
    uint64_t time : 48, thread : 12, bytes : 4;
} touch;
static struct { touch write, read; } history[MAX_SHARED_BYTES / 4];
static _Alignas(16) char shared[MAX_SHARED_BYTES];

void poison_shared_memory(void) { memset(shared, POISON, block.shared_bytes); }

static inline void check_alignment(address at, int size, int mode, int line) {
    if (at & (size - 1)) fault(MISALIGNED_ADDRESS, line, "misaligned %s of %d bytes at %#lx", VERBS[mode], size, at);
}

static char *outside_device_memory(address at, int size, int mode, int line) {
    region *near = region_near(at);
    if (near && near->bytes && near->context != block.context)
        fault(ILLEGAL_ADDRESS, line, "%s of another context's memory", VERBS[mode]);
    if (near && near->bytes)
        fault(ILLEGAL_ADDRESS, line, "out-of-bounds %s of %d bytes at offset %ld of an allocation of %zu",
              VERBS[mode], size, (long)(at - near->start), near->size);
    if (pinned_bytes(at, size)) return (char *)at;
    fault(ILLEGAL_ADDRESS, line, "%s at %#lx, which is %s", VERBS[mode], at,
          near ? "not allocated" : "a host pointer or no pointer at all");
}

EXPORT char *ptx_global(address at, int size, int mode, int line) {
    check_alignment(at, size, mode, line);
    region *near = region_near(at);
    if (!near || near->context != block.context || !fits(at - near->start, size, near->size))
        return outside_device_memory(at, size, mode, line);
    if (mode != READ && near->is_constant) fault(ILLEGAL_ADDRESS, line, "write to constant memory");
    return near->bytes + (at - near->start);
}

static inline bool is_unordered(touch earlier) {
    if (earlier.time < block.synchronized) return false;
    uint32_t warp = running->registers.warp;
    return earlier.thread / WARP != warp || earlier.time >= block.warp_synchronized[warp];
}

/* Two writes are not compared: kernels often have several threads store the same value. */
static inline void check_for_race(address at, int size, int mode, int line) {
    touch mine = {block.now, running->index, size >= 4 ? 15 : ((1 << size) - 1) << at % 4};
    for (size_t word = at / 4; word * 4 < at + size; word++) {
        touch other = mode == READ ? history[word].write : history[word].read;
        if (is_unordered(other) && other.bytes & mine.bytes && other.thread != mine.thread)
            fault(LAUNCH_FAILED, line, "race: %s of shared memory at %lu, which thread %d %s with no barrier between",
                  VERBS[mode], at, (int)other.thread, mode == READ ? "wrote" : "read");
        if (mode == WRITE) history[word].write = mine;
        else if (!is_unordered(history[word].read)) history[word].read = mine;
    }
}

static inline void check_bounds(const char *space, address at, int size, size_t room, int mode, int line) {
    check_alignment(at, size, mode, line);
    if (!fits(at, size, room))
        fault(ILLEGAL_ADDRESS, line, "out-of-bounds %s of %d bytes at offset %ld of %zu bytes of %s",
              VERBS[mode], size, (long)at, room, space);
}

EXPORT char *ptx_shared(address at, int size, int mode, int line) {
    check_bounds("shared memory", at, size, block.shared_bytes, mode, line);
    if (mode != ATOMIC) check_for_race(at, size, mode, line);
    return shared + at;
}

EXPORT char *ptx_local(address at, int size, int mode, int line) {
    check_bounds("local memory", at, size, block.kernel->local_bytes, mode, line);
    return running->local + at;
}

EXPORT const char *ptx_param(address at, int size, int mode, int line) {
    check_bounds("parameters", at, size, block.kernel->parameter_bytes, mode, line);
    return block.parameters + at;
}

EXPORT char *ptx_generic(address at, int size, int mode, int line) {
    if (at >> 56 == SHARED_WINDOW >> 56) return ptx_shared(at - SHARED_WINDOW, size, mode, line);
    if (at >> 56 == LOCAL_WINDOW >> 56) return ptx_local(at - LOCAL_WINDOW, size, mode, line);
    return ptx_global(at, size, mode, line);
}

/* cp.async. The destination is poisoned at once, and gets the data only when its thread waits. */
enum { MAX_COPIES = 256 };
static struct copy {
    char bytes[16];
    uint32_t to;
    int size, group, line;
} copies[MAX_THREADS][MAX_COPIES];

EXPORT void ptx_start_copy(address to, address from, int size, uint32_t source_size, int line) {
    if (source_size > (uint32_t)size) fault(ILLEGAL_INSTRUCTION, line, "copies %u bytes into %d", source_size, size);
    if (running->copies == MAX_COPIES) fault(NOT_SUPPORTED, line, "more copies in flight than the stand-in holds");
    struct copy *started = &copies[running->index][running->copies++];
    *started = (struct copy){.to = to, .size = size, .group = running->copy_groups, .line = line};
    if (source_size) {
        check_alignment(from, size, READ, line);
        ptx_global(from + source_size - 1, 1, READ, line);
        memcpy(started->bytes, ptx_global(from, 1, READ, line), source_size);
    }
    memset(ptx_shared(to, size, WRITE, line), POISON, size);
}

EXPORT void ptx_commit_copies(void) { running->copy_groups++; }

EXPORT void ptx_wait_for_copies(int groups_left) {
    struct copy *mine = copies[running->index];
    int done = 0;
    for (; done < running->copies && mine[done].group < running->copy_groups - groups_left; done++)
        memcpy(ptx_shared(mine[done].to, mine[done].size, WRITE, mine[done].line), mine[done].bytes, mine[done].size);
    running->copies -= done;
    memmove(mine, mine + done, running->copies * sizeof *mine);
}
