"""The model flags, which are fixed while a model is loaded."""

import os
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from cyclopts import Parameter
from pydantic import BeforeValidator, Field, model_validator

from decoding_lab.settings.validation import Definitions

DEFAULT_BASE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# As the scripts of StreamingLLM and ChatQA have it.
BASE_MODEL_ALIASES = ("--repo-id-or-model-path", "--model-name-or-path", "--model-folder")
LOCATIONS = (
    "base_model", "lora_model", "tokenizer_path",
    "draft_base_model", "draft_lora_model", "draft_tokenizer_path",
)  # fmt: skip
# These describe one machine or one operator's trust, and do not change what is asked.
LOCAL_FLAGS = {
    "gpus", "only_cpu", "cache_size", "max_batch_size", "trust_remote_code", "vllm_timeout",
    "vllm_gpu_memory_utilization",
}  # fmt: skip
FLAG_NEEDS = {
    "vllm_draft_k": "use_vllm",
    "vllm_max_model_len": "use_vllm",
    "vllm_gpu_memory_utilization": "use_vllm",
    "vllm_timeout": "vllm_url",
    "alpha": "use_ntk",
    "start_size": "enable_streaming",
    "recent_size": "enable_streaming",
}


def _location(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        text = os.path.expanduser(value).strip()
        return None if text.lower() in ("", "none") else text
    return value


def _gpu_list(value: Any) -> Any:
    if isinstance(value, list | tuple | int):
        return ",".join(map(str, [value] if isinstance(value, int) else value))
    return (value.replace(" ", "") or None) if isinstance(value, str) else value


def _alpha(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        if value == "auto" or (not isinstance(value, bool) and 1 <= float(value) <= 1024):
            return value
    raise ValueError("Input should be auto, or a number from 1 to 1024")


Location = Annotated[str | None, BeforeValidator(_location)]
Dtype = Literal["auto", "float32", "bfloat16", "float16", "int8"]


class ModelSettings(Definitions):
    base_model: Annotated[str, BeforeValidator(_location), Parameter(alias=BASE_MODEL_ALIASES)] = (
        Field(DEFAULT_BASE, description="A Hugging Face id, a folder, or a .gguf file.")
    )
    gguf_file: Location = Field(None, description="A GGUF file inside base_model, to load from.")
    lora_model: Location = Field(None, description="A PEFT adapter: an id, or a folder.")
    tokenizer_path: Location = Field(
        None, description="The tokenizer. By default the adapter's if it has one, else the base's."
    )
    chat_template: Location = Field(
        None, description="A Jinja file, or llama2, alpaca or chatqa. By default, the model's own."
    )
    load_in_8bit: bool = Field(False, description="Quantize to 8 bits with bitsandbytes.")
    load_in_4bit: bool = Field(False, description="Quantize to 4 bits (NF4) with bitsandbytes.")
    dtype: Dtype = Field(
        "auto",
        description="How weights are stored. auto is this hardware's fastest float type; "
        "int8 is faster still on a CPU.",
    )
    draft_base_model: Location = Field(
        "auto",
        description="A small model with the same tokenizer, for speculation, or none. "
        "auto is SmolLM2-135M-Instruct with the default base, and none with any other.",
    )
    draft_lora_model: Location = Field(None, description="An adapter for the draft.")
    draft_tokenizer_path: Location = Field(None, description="The draft's tokenizer.")
    draft_model_load_in_8bit: bool = Field(False, description="Quantize the draft to 8 bits.")
    draft_model_load_in_4bit: bool = Field(False, description="Quantize the draft to 4 bits.")
    draft_dtype: Dtype | None = Field(
        None, description="How the draft is stored; by default as dtype. On a CPU, auto is int8."
    )
    gpus: Annotated[str | None, BeforeValidator(_gpu_list)] = Field(
        None,
        pattern=r"^\d{1,3}(,\d{1,3})*$",
        description="The GPUs to spread the model over, such as 0,1. By default all.",
    )
    only_cpu: bool = Field(False, description="Use the CPU even if there is a GPU.")
    use_flash_attention_2: bool = Field(
        False, description="Insist on torch's flash attention kernel. Needs CUDA."
    )
    use_ntk: bool = Field(False, description="Stretch RoPE by NTK scaling, for a longer context.")
    alpha: Annotated[float | Literal["auto"], BeforeValidator(_alpha)] = Field(
        "auto",
        description="The NTK factor, from 1 to 1024. auto picks one for each request, and is 1 "
        "within the trained length.",
    )
    enable_streaming: bool = Field(
        False, description="Attend only to the first and the latest tokens, so text has no limit."
    )
    start_size: int = Field(
        4, ge=0, le=10**6, description="The attention sinks: first tokens kept."
    )
    recent_size: int = Field(2000, ge=2, le=10**7, description="The latest tokens kept.")
    cache_8bit: bool = Field(False, description="Store keys and values in 8 bits.")
    cache_size: int | None = Field(
        None, ge=2, description="The KV budget in tokens. By default, from free memory."
    )
    max_batch_size: int = Field(32, ge=1, le=4096, description="The most requests in flight.")
    use_vllm: bool = Field(False, description="Run vLLM in this process, in place of our engine.")
    vllm_draft_k: int = Field(4, ge=1, le=64, description="The draft length under use_vllm.")
    vllm_max_model_len: int | None = Field(
        None, ge=2, description="The context under use_vllm. By default, the longest that fits."
    )
    vllm_gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="The share of each GPU's memory that vLLM may take."
    )
    vllm_url: str | None = Field(
        None,
        pattern=r"^https?://[^\s@?#]+$",
        description="Ask this running OpenAI-compatible server. Its key goes in VLLM_API_KEY.",
    )
    vllm_timeout: float = Field(
        300, gt=0, description="How many seconds the server at vllm_url may stay silent."
    )
    trust_remote_code: bool = Field(
        False, description="Run code that comes with the model. Never offered on the page."
    )

    @property
    def draft(self) -> str | None:
        if self.draft_base_model == "auto":
            return DEFAULT_DRAFT if self.base_model == DEFAULT_BASE and self.is_built_in else None
        return self.draft_base_model

    @property
    def is_built_in(self) -> bool:
        return not (self.use_vllm or self.vllm_url)

    def describe(self, **resolved: Any) -> dict[str, Any]:
        """A record's `model`."""
        return {**self.model_dump(), "draft_base_model": self.draft, **resolved}

    def with_absolute_paths(self) -> Self:
        """For a process that has another working folder."""
        named = {name: getattr(self, name) for name in (*LOCATIONS, "chat_template")}
        paths = {n: os.path.abspath(p) for n, p in named.items() if p and os.path.exists(p)}
        return self.model_copy(update=paths)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for prefix, dtype in (("", "dtype"), ("draft_model_", "draft_dtype")):
            chosen = [
                n for n in (f"{prefix}load_in_8bit", f"{prefix}load_in_4bit") if getattr(self, n)
            ]
            if len(chosen) == 2:
                raise ValueError(f"{chosen[0]} and {chosen[1]} cannot both be on. Choose one.")
            if chosen and getattr(self, dtype) == "int8":
                raise ValueError(f"{dtype} int8 and {chosen[0]} both quantize. Choose one.")
        if self.use_vllm and self.vllm_url:
            raise ValueError("use_vllm and vllm_url cannot both be given. Choose one.")
        for name, needed in FLAG_NEEDS.items():
            is_set = getattr(self, name) != type(self).model_fields[name].default
            if is_set and not getattr(self, needed) and (name, self.alpha) != ("alpha", 1):
                raise ValueError(f"{name} has no effect without {needed}.")
        if self.gguf_file and os.path.isfile(self.base_model):
            raise ValueError("base_model is a file already. Give its folder, or no gguf_file.")
        for name, value in self:
            if (
                name.startswith("draft_")
                and name != "draft_base_model"
                and value
                and not self.draft
            ):
                raise ValueError(f"{name} needs a draft. Name one with draft_base_model.")
        return self
