/* A CRC is linear: that of the whole is the XOR of each part's remainder, multiplied by x to the
 * number of bits that follow the part. So the parts can be read in any order, by any thread.
 *
 * Polynomials are bit-reversed throughout: the lowest bit is the highest power of x. */
#include "checksum.h"

#include <stdatomic.h>
#include <string.h>

#include "cpu.h"
#include "mapping.h"

#define POLYNOMIAL UINT32_C(0xedb88320)
#define X_TO_THE_0 (UINT32_C(1) << 31)

static uint32_t times_x(uint32_t value) { return value >> 1 ^ (value & 1 ? POLYNOMIAL : 0); }

static uint32_t crc_multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a != 0; a <<= 1, b = times_x(b)) product ^= a & X_TO_THE_0 ? b : 0;
    return product;
}

static uint32_t x_to_the(uint64_t power) {
    uint32_t result = X_TO_THE_0;
    for (uint32_t square = times_x(X_TO_THE_0); power != 0; power >>= 1) {
        if (power & 1) result = crc_multiply(result, square);
        square = crc_multiply(square, square);
    }
    return result;
}

typedef struct {
    uint32_t after[8][256]; /* [n][byte]: what the byte leaves when n more have followed */
} crc_tables;

/* They take microseconds to make, so none is kept. */
static void fill_crc_tables(crc_tables *tables) {
    uint32_t(*after)[256] = tables->after;
    for (uint32_t byte = 0; byte < 256; byte++) {
        after[0][byte] = byte;
        for (int bit = 0; bit < 8; bit++) after[0][byte] = times_x(after[0][byte]);
    }
    for (int n = 1; n < 8; n++)
        for (int byte = 0; byte < 256; byte++)
            after[n][byte] = after[n - 1][byte] >> 8 ^ after[0][after[n - 1][byte] & 255];
}

/* Slicing-by-8. */
static uint32_t crc_by_tables(const crc_tables *tables, uint32_t crc, const uint8_t *data,
                              size_t bytes) {
    for (; bytes >= 8; data += 8, bytes -= 8) {
        uint64_t word;
        memcpy(&word, data, sizeof word);
        word ^= crc;
        crc = 0;
        for (int n = 0; n < 8; n++) crc ^= tables->after[7 - n][word >> 8 * n & 255];
    }
    for (; bytes > 0; data++, bytes--) crc = crc >> 8 ^ tables->after[0][(crc ^ *data) & 255];
    return crc;
}

/* A way to continue a remainder over one or more whole blocks. */
typedef struct {
    const char *features[2]; /* that the CPU must have; NULL for none */
    size_t block;
    uint32_t (*update)(const crc_tables *tables, uint32_t crc, const uint8_t *data, size_t bytes);
} crc_method;

#if defined(__x86_64__)
#define CRC_REGISTERS 8   /* enough to hide a multiply's latency */
#define CRC_PREFETCH 4096 /* the hardware's stops at the end of a page */

/* Folding: a carry-less multiply moves each 64 bits on by one block and keeps their remainder, so
 * only the last block is left for the tables. The product itself adds 33 to the power of x. */
#define DEFINE_CRC_FOLD(name, features, width, multiply, operands) \
    __attribute__((target(features))) static uint32_t name( \
        const crc_tables *tables, uint32_t crc, const uint8_t *data, size_t bytes) { \
        typedef uint64_t vector __attribute__((vector_size(width))); \
        enum { BLOCK = CRC_REGISTERS * width }; \
        const uint64_t halves[] = {x_to_the(8 * BLOCK + 64 - 33), x_to_the(8 * BLOCK - 33)}; \
        vector factors = {0}, sums[CRC_REGISTERS], last[CRC_REGISTERS]; \
        for (size_t i = 0; i < width / 8; i++) factors[i] = halves[i % 2]; \
        _Pragma("GCC unroll 8") for (size_t i = 0; i < CRC_REGISTERS; i++) \
            memcpy(&sums[i], data + i * width, width); \
        sums[0] ^= (vector){crc}; \
        for (size_t at = BLOCK; at < bytes; at += BLOCK) { \
            _Pragma("GCC unroll 8") for (size_t i = 0; i < CRC_REGISTERS; i++) { \
                const uint8_t *source = data + at + i * width; \
                if (i * width % 64 == 0) \
                    __builtin_prefetch((const void *)((uintptr_t)source + CRC_PREFETCH)); \
                vector low = sums[i], high = sums[i], next; \
                __asm__(multiply " $0x00, " operands : "+x"(low) : "x"(factors)); \
                __asm__(multiply " $0x11, " operands : "+x"(high) : "x"(factors)); \
                memcpy(&next, source, width); \
                sums[i] = low ^ high ^ next; \
            } \
        } \
        _Pragma("GCC unroll 8") for (size_t i = 0; i < CRC_REGISTERS; i++) last[i] = sums[i]; \
        return crc_by_tables(tables, 0, (const uint8_t *)last, BLOCK); \
    }

DEFINE_CRC_FOLD(crc_by_zmm, "avx512f,vpclmulqdq", 64, "vpclmulqdq", "%1, %0, %0")
DEFINE_CRC_FOLD(crc_by_ymm, "avx2,vpclmulqdq", 32, "vpclmulqdq", "%1, %0, %0")
DEFINE_CRC_FOLD(crc_by_xmm, "pclmul", 16, "pclmulqdq", "%1, %0")
#else
#if defined(__aarch64__)
#define CRC_TARGET "+crc"
#define CRC_INSTRUCTION "crc32x %w0, %w0, %x1"
#else
#define CRC_TARGET "armv8-a,crc" /* a 64-bit core under a 32-bit system */
#define CRC_INSTRUCTION "crc32w %0, %0, %1"
#endif
#define CRC_STREAMS 3 /* the instruction's latency */

__attribute__((target(CRC_TARGET))) static uint32_t crc_by_instruction(
    const crc_tables *tables, uint32_t crc, const uint8_t *data, size_t bytes) {
    (void)tables;
    size_t length = bytes / CRC_STREAMS;
    uint32_t streams[CRC_STREAMS] = {crc};
    for (size_t at = 0; at < length; at += sizeof(uintptr_t)) {
#pragma GCC unroll 3
        for (size_t i = 0; i < CRC_STREAMS; i++) {
            uintptr_t word;
            memcpy(&word, data + i * length + at, sizeof word);
            __asm__(CRC_INSTRUCTION : "+r"(streams[i]) : "r"(word));
        }
    }
    uint32_t shift = x_to_the(8 * (uint64_t)length);
    return crc_multiply(crc_multiply(streams[0], shift) ^ streams[1], shift) ^ streams[2];
}
#endif

/* Fastest first. */
static const crc_method crc_methods[] = {
#if defined(__x86_64__)
    {{"vpclmulqdq", "avx512f"}, CRC_REGISTERS * 64, crc_by_zmm},
    {{"vpclmulqdq", "avx2"}, CRC_REGISTERS * 32, crc_by_ymm},
    {{"pclmul"}, CRC_REGISTERS * 16, crc_by_xmm},
#else
    {{"crc"}, CRC_STREAMS * sizeof(uintptr_t), crc_by_instruction},
#endif
    {{NULL}, 1, crc_by_tables},
};

static const crc_method *choose_crc_method(void) {
    for (const crc_method *method = crc_methods;; method++) {
        const char *const *needs = method->features;
        if ((!needs[0] || packager_cpu_has(needs[0])) && (!needs[1] || packager_cpu_has(needs[1])))
            return method;
    }
}

typedef struct {
    const uint8_t *data;
    size_t bytes;
    const crc_method *method;
    crc_tables tables;
    _Atomic uint32_t total;
} crc_job;

/* A part is one huge page of the address space, so no two threads wait for the same page fault. */
static size_t crc_part_start(const crc_job *job, int32_t part) {
    size_t start = part == 0 ? 0 : (size_t)part * HUGE_PAGE - (uintptr_t)job->data % HUGE_PAGE;
    return start < job->bytes ? start : job->bytes;
}

static int32_t add_crc_part(void *const *arguments, void *scratch, int32_t part, int32_t previous,
                            void *common) {
    (void)scratch, (void)previous, (void)common;
    crc_job *job = arguments[0];
    size_t start = crc_part_start(job, part), end = crc_part_start(job, part + 1);
    size_t rest = (end - start) % job->method->block, blocks = end - start - rest;
    uint32_t crc = part == 0 ? UINT32_MAX : 0;
    if (blocks > 0) crc = job->method->update(&job->tables, crc, job->data + start, blocks);
    crc = crc_by_tables(&job->tables, crc, job->data + end - rest, rest);
    crc = crc_multiply(crc, x_to_the(8 * (uint64_t)(job->bytes - end)));
    atomic_fetch_xor_explicit(&job->total, crc, memory_order_relaxed);
    return 0;
}

uint32_t packager_crc32(const void *data, size_t bytes, packager_executor executor) {
    crc_job job = {.data = data, .bytes = bytes, .method = choose_crc_method()};
    fill_crc_tables(&job.tables);
    void *const arguments[] = {&job};
    int32_t parts = (int32_t)(((uintptr_t)data % HUGE_PAGE + bytes) / HUGE_PAGE) + 1;
    if (executor.pool && parts > 1)
        executor.run(executor.pool, add_crc_part, arguments, parts);
    else
        packager_run_in_turn(add_crc_part, arguments, NULL, parts);
    return ~atomic_load_explicit(&job.total, memory_order_relaxed);
}
