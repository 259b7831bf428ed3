/* Polynomials are bit-reversed throughout: the lowest bit is the highest power of x. */
#include "checksum.h"

#include <string.h>

#include "cpu.h"

#define POLYNOMIAL UINT32_C(0xedb88320)

static uint32_t times_x(uint32_t value) { return value >> 1 ^ (value & 1 ? POLYNOMIAL : 0); }

/* Eight bytes a step. The tables take microseconds to make, so none is kept. */
static uint32_t crc_by_tables(uint32_t crc, const uint8_t *data, size_t bytes) {
    uint32_t after[8][256]; /* [n][byte]: what the byte leaves when n more have followed */
    for (uint32_t byte = 0; byte < 256; byte++) {
        after[0][byte] = byte;
        for (int bit = 0; bit < 8; bit++) after[0][byte] = times_x(after[0][byte]);
    }
    for (int n = 1; n < 8; n++)
        for (int byte = 0; byte < 256; byte++)
            after[n][byte] = after[n - 1][byte] >> 8 ^ after[0][after[n - 1][byte] & 255];

    for (; bytes >= 8; data += 8, bytes -= 8) {
        uint64_t word;
        memcpy(&word, data, sizeof word);
        word ^= crc;
        crc = 0;
        for (int n = 0; n < 8; n++) crc ^= after[7 - n][word >> 8 * n & 255];
    }
    for (; bytes > 0; data++, bytes--) crc = crc >> 8 ^ after[0][(crc ^ *data) & 255];
    return crc;
}

#if defined(__x86_64__)
#include <emmintrin.h>

#define CRC_FEATURE "pclmul"
#define CRC_BLOCK 128
#define CRC_PREFETCH 4096 /* the hardware's stops at the end of a page */

/* A factor that multiplies half a register by x to this power, modulo the polynomial. */
static long long shifter(int power) {
    uint32_t value = UINT32_C(1) << 31;
    for (int i = 0; i < power - 33; i++) value = times_x(value); /* the product adds the 33 */
    return value;
}

/* Multiplying without carries moves each block on to the next, and keeps the remainder. */
static uint32_t crc_by_hardware(uint32_t crc, const uint8_t *data, size_t bytes) {
    enum { LANES = CRC_BLOCK / sizeof(__m128i) };
    const __m128i factors = _mm_set_epi64x(shifter(8 * CRC_BLOCK), shifter(8 * CRC_BLOCK + 64));
    __m128i lanes[LANES];
    memcpy(lanes, data, sizeof lanes);
    lanes[0] ^= _mm_cvtsi32_si128((int)crc);
    for (size_t at = CRC_BLOCK; at < bytes; at += CRC_BLOCK) {
        __builtin_prefetch((const void *)((uintptr_t)data + at + CRC_PREFETCH));
        __builtin_prefetch((const void *)((uintptr_t)data + at + CRC_PREFETCH + CRC_BLOCK / 2));
        for (size_t i = 0; i < LANES; i++) {
            __m128i first = lanes[i], second = lanes[i];
            __asm__("pclmulqdq $0x00, %1, %0" : "+x"(first) : "x"(factors));
            __asm__("pclmulqdq $0x11, %1, %0" : "+x"(second) : "x"(factors));
            lanes[i] = first ^ second ^ _mm_loadu_si128((const __m128i *)(data + at) + i);
        }
    }
    return crc_by_tables(0, (const uint8_t *)lanes, sizeof lanes);
}
#elif defined(__aarch64__)
#define CRC_FEATURE "crc"
#define CRC_BLOCK 8

static uint32_t crc_by_hardware(uint32_t crc, const uint8_t *data, size_t bytes) {
    for (size_t at = 0; at < bytes; at += CRC_BLOCK) {
        uint64_t word;
        memcpy(&word, data + at, sizeof word);
        __asm__(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    }
    return crc;
}
#endif

uint32_t packager_crc32(const void *data, size_t bytes) {
    uint32_t crc = UINT32_MAX;
    size_t done = 0;
#ifdef CRC_FEATURE
    if (bytes >= CRC_BLOCK && packager_cpu_has(CRC_FEATURE)) {
        done = bytes - bytes % CRC_BLOCK;
        crc = crc_by_hardware(crc, data, done);
    }
#endif
    return ~crc_by_tables(crc, (const uint8_t *)data + done, bytes - done);
}
