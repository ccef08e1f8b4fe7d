"""Keeps the libraries' chatter off the terminal. Download progress stays."""

import logging
import warnings
from typing import Any

import transformers


def _without_bar(factory: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return factory(*arguments, **{**options, "disable": True})


def silence_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.set_tqdm_hook(_without_bar)
    for library in ("bitsandbytes", "peft", "accelerate", "huggingface_hub", "kernels"):
        logging.getLogger(library).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=library)
