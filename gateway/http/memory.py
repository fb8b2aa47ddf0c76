"""Keeps the process's resident memory flat."""

import ctypes
import platform

M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
LARGE_BLOCK = 128 * 1024  # bytes


def return_large_blocks_when_freed() -> None:
    """Has glibc map each large block by itself, so that freeing it gives it back to the system.

    Left alone, glibc raises this threshold whenever a large block is freed. asyncio's receive buffers, of 256 KiB,
    then come from the heap, and the small objects that settle between them keep it from ever shrinking.
    """
    library, _version = platform.libc_ver()
    if library == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK)
