/* The block that is running. Translated kernels call the functions whose names begin with ptx_. */
#pragma once
#include "driver.h"

enum { WARP = 32 };
/* Where generic addresses show the other spaces; ptx/memory.py has the same numbers. */
#define SHARED_WINDOW (1ULL << 56)
#define LOCAL_WINDOW (2ULL << 56)

/* The order of ptx/function.py's SPECIAL_REGISTERS. */
typedef struct {
    uint32_t tid[3], ntid[3], ctaid[3], nctaid[3], lane, warp, dynamic_shared;
} special_registers;

typedef struct thread thread;
/* Does a warp-wide instruction for the lanes in `present`, which all wait at it. */
typedef void collective(thread *lanes, uint32_t present, int variant);

struct thread {
    void *stack_pointer;
    enum { NEW, READY, AT_WARP, AT_BARRIER, DONE } state;
    int index, line;
    char *stack, *local;
    special_registers registers;
    collective *operation;
    int variant;
    uint32_t members;
    bool must_converge;
    int copies, copy_groups; /* of cp.async: those in flight, and the groups committed so far */
    uint32_t *values; /* the operands of what it waits at, and then the results */
};

typedef struct {
    const launch *launch;
    const kernel_image *kernel;
    context *context;
    const char *parameters;
    uint32_t shared_bytes;
    /* Each synchronisation is a tick. A warp meets at any collective, and is fenced by bar.warp. */
    uint64_t now, launched, started, synchronized, warp_met[MAX_THREADS / WARP], warp_fenced[MAX_THREADS / WARP];
} block_state;

extern block_state block;
extern thread *running;

_Noreturn void fault(result, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));
void wait_for_warp(collective *, int variant, uint32_t members, bool must_converge, uint32_t *values, int line);
void reset_for_block(void);
void forget_waits(void);
void check_overlap(uint64_t written, int mode, int line);
void check_last_write(void);
char *ptx_shared(address, int size, int mode, int line);
enum { READ, WRITE, ATOMIC, CACHED_READ }; /* as in ptx/memory.py */

typedef enum { IN_SHARED, GLOBAL_LOAD, GLOBAL_STORE, TRAFFIC_KINDS } traffic_kind;
extern bool counts_traffic;
void start_counting(const char *kernel);
void note_access(traffic_kind, address, int size, int line);
void count_noted(void);
