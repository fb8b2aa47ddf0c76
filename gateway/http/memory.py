"""Keeps the process's resident memory flat."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# Both are above the 256 KiB that asyncio allocates for each read of a socket, or each token would map memory anew.
LARGE_BLOCK_BYTES = 272 * 1024
SPARE_HEAP_BYTES = 512 * 1024  # kept by each thread


def return_large_blocks_when_freed() -> None:
    """Has glibc map each large block by itself, so that freeing it gives it back to the system.

    Left alone, glibc raises this threshold whenever a large block is freed. Request bodies
    then come from the heap, and the small objects that settle between them keep it from ever shrinking.
    """
    library, _version = platform.libc_ver()
    if library == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES)
        mallopt(M_TRIM_THRESHOLD, SPARE_HEAP_BYTES)
