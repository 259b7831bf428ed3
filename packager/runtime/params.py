"""The header of params.bin. docs/formats.md gives the layout, and runtime_c/params.c reads it."""

import struct

MAGIC = b"PKGRPARM"
VERSION = 1
PAYLOAD_OFFSET = 4096
HEADER = struct.Struct("<8sIIQI4x32s")
