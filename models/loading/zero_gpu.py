"""Hugging Face's ZeroGPU, where weights load onto a pretended GPU that cannot yet compute."""

import os


def is_zero_gpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")
