"""Keeps the process's resident memory flat."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# Both are above the 256 KiB that one read of a socket may take, or each read would map memory anew.
LARGE_BLOCK_BYTES = 272 * 1024
SPARE_HEAP_BYTES = 512 * 1024  # kept by each thread


def return_large_blocks_when_freed() -> None:
    """Has glibc map each large block by itself, so that freeing it gives it back to the system.

    Left alone, glibc raises this threshold whenever a large block is freed. Request bodies
    then come from the heap, and the small objects that settle between them keep it from ever shrinking.
    """
    if glibc := _glibc():
        glibc.mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES)
        glibc.mallopt(M_TRIM_THRESHOLD, SPARE_HEAP_BYTES)


def return_free_pages() -> None:
    """Gives back the gaps in the heap, of which glibc by itself returns only the last.

    They pile up under load, since a gap that is too small for the next block makes the heap grow.
    """
    if glibc := _glibc():
        glibc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    library, _version = platform.libc_ver()
    return ctypes.CDLL(None) if library == "glibc" else None
