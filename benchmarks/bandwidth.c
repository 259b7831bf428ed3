/* bandwidth THREADS: for each line of input, prints the most bytes a second that so many threads
 * read from memory.
 *
 * Each thread reads its own part of a buffer on huge pages, as 1 to 8 streams, with and without
 * prefetches. The way that does best is timed again, since the best of noisy times is too good.
 *
 * One process serves all rounds. A virtual machine hands freed memory back to its host some two
 * seconds later, which slows whichever engine is then being timed. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define BYTES ((size_t)512 << 20) /* far more than any cache */
#define HUGE_PAGE ((size_t)2 << 20)
#define MAX_THREADS 256
#define PASSES 5

typedef struct {
    const volatile char *start;
    size_t bytes, streams, ahead;
} part;

/* One byte brings in a whole cache line, so the width of the CPU's vectors does not matter. */
static void *read_part(void *argument) {
    const part own = *(part *)argument;
    size_t length = own.bytes / own.streams - 4160; /* so that the streams fall in other sets */
    for (size_t at = 0; at < length; at += 64)
        for (size_t stream = 0; stream < own.streams; stream++) {
            const volatile char *line = own.start + stream * length + at;
            if (own.ahead) __builtin_prefetch((const char *)line + own.ahead);
            (void)*line;
        }
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double rate(const char *buffer, size_t threads, size_t streams, size_t ahead) {
    pthread_t ids[MAX_THREADS];
    part parts[MAX_THREADS];
    double start = now();
    for (size_t n = 0; n < threads; n++) {
        parts[n] = (part){buffer + n * (BYTES / threads), BYTES / threads, streams, ahead};
        if (n && pthread_create(&ids[n], NULL, read_part, &parts[n])) exit(1);
    }
    read_part(&parts[0]);
    for (size_t n = 1; n < threads; n++) pthread_join(ids[n], NULL);
    return (double)BYTES / (now() - start);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_rate(const char *buffer, size_t threads, size_t streams, size_t ahead) {
    double rates[PASSES];
    for (int pass = 0; pass < PASSES; pass++) rates[pass] = rate(buffer, threads, streams, ahead);
    qsort(rates, PASSES, sizeof *rates, ascending);
    return rates[PASSES / 2];
}

static double best_rate(const char *buffer, size_t threads) {
    double best = 0;
    size_t best_streams = 1, best_ahead = 0;
    for (size_t streams = 1; streams <= 8; streams *= 2)
        for (size_t ahead = 0; ahead <= 2048; ahead += 2048) {
            double found = median_rate(buffer, threads, streams, ahead);
            if (found > best) best = found, best_streams = streams, best_ahead = ahead;
        }
    return median_rate(buffer, threads, best_streams, best_ahead);
}

int main(int argc, char **argv) {
    size_t threads = argc > 1 ? strtoul(argv[1], NULL, 10) : 0;
    char *buffer = aligned_alloc(HUGE_PAGE, BYTES);
    if (threads < 1 || threads > MAX_THREADS || !buffer) return 2;
    madvise(buffer, BYTES, MADV_HUGEPAGE);
    memset(buffer, 1, BYTES);
    while (getchar() == '\n') {
        printf("%.0f\n", best_rate(buffer, threads));
        fflush(stdout);
    }
}
