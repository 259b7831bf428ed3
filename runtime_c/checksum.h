/* The checksum of the params. */
#ifndef PACKAGER_CHECKSUM_H
#define PACKAGER_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* CRC-32, as zlib computes it. */
uint32_t packager_crc32(const void *data, size_t bytes);

#endif
