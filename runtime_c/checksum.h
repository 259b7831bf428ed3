/* The checksum of the params. */
#ifndef PACKAGER_CHECKSUM_H
#define PACKAGER_CHECKSUM_H

#include "pool.h"

/* CRC-32, as zlib computes it. */
uint32_t packager_crc32(const void *data, size_t bytes, packager_executor executor);

#endif
