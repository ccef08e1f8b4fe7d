"""Memory straight from the system, for the CPU kernels."""

import contextlib
import mmap

import torch


def map_bytes(size: int, huge_pages: bool) -> torch.Tensor:
    """Zeros that take memory only as they are written, and give it all back when they go.

    The allocator would keep freed blocks, and a server would slowly grow. Huge pages are several
    times quicker to take, but come 2 MB at a time.
    """
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)
