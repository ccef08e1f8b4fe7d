"""On a ZeroGPU Space, only a declared function has a GPU, and it runs in a forked worker."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from models.zero_gpu import is_zero_gpu

GPU_SECONDS = 90
Function = TypeVar("Function", bound=Callable[..., Any])


def on_gpu(function: Function) -> Function:
    if not is_zero_gpu():
        return function
    import spaces  # every Space has it

    return cast(Function, spaces.GPU(duration=GPU_SECONDS)(function))
