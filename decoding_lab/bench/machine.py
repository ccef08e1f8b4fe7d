"""What the hardware can do, and what we take of it."""

import platform
import sys
import time
from pathlib import Path

import psutil
import torch

PROBE_BYTES = 512 << 20  # far larger than any cache


def read_bandwidth(device: str) -> float:
    """Bytes a second that torch reads when it sums a large tensor."""
    probe = torch.ones(PROBE_BYTES // 4, dtype=torch.float32, device=device)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        probe.sum().item()
        seconds.append(time.perf_counter() - started)
    return PROBE_BYTES / sorted(seconds)[1]


def peak_memory(device: str) -> int:
    if device.startswith("cuda"):
        return sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource  # not on Windows

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def describe_hardware(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
