"""Other engines, given the same tokens and settings as ours."""

import time
from pathlib import Path
from typing import Any

import torch

from decoding.engine.task import Task
from decoding_lab.backends.built_in.planning import make_plan
from decoding_lab.backends.built_in.setup import Setup
from decoding_lab.bench.contenders import Timing
from decoding_lab.settings.request import Request
from decoding_lab.settings.validation import parse
from models.loading import hub
from models.loading.reference import load_reference


def _task(request: dict[str, Any], setup: Setup) -> tuple[Task, list[int]]:
    plan = make_plan(parse(Request, request), setup)
    return plan.task, [] if plan.request.ignore_eos else sorted(setup.target.end_tokens)


class Arrivals:
    """A transformers streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._seen_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._seen_prompt:
            self.times += [time.perf_counter()] * tokens.numel()
        self._seen_prompt = True

    def end(self) -> None:
        pass


class TransformersPeer:
    def __init__(self, setup: Setup, dtype: str, with_draft: bool) -> None:
        self._setup = setup
        floats = torch.bfloat16 if dtype == "int8" else getattr(torch, dtype)
        self.model = load_reference(setup.target, setup.hardware, floats)
        draft = setup.draft if with_draft else None
        self._draft = draft and load_reference(draft, setup.hardware, floats)

    def run(self, request: dict[str, Any]) -> Timing:
        task, end_tokens = _task(request, self._setup)
        sampling, device = task.sampling, self.model.device
        options: dict[str, Any] = {"do_sample": sampling.temperature > 0}
        if sampling.temperature:
            names = ("temperature", "top_k", "top_p", "typical_p")
            options |= {name: getattr(sampling, name) for name in names}
            options["min_p"] = sampling.min_p or None
        if task.guidance:
            options["guidance_scale"] = task.guidance.scale
            negative = torch.tensor([task.guidance.negative_prompt], device=device)
            options["negative_prompt_ids"] = negative
        if task.speculation and self._draft:
            options["assistant_model"] = self._draft
        elif task.speculation:
            options["prompt_lookup_num_tokens"] = 10
        torch.manual_seed(sampling.seed)
        prompt, arrivals = torch.tensor([task.prompt], device=device), Arrivals()
        started = time.perf_counter()
        output = self.model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=task.max_tokens,
            repetition_penalty=sampling.repetition_penalty,
            eos_token_id=end_tokens or None,
            pad_token_id=0,
            streamer=arrivals,
            **options,
        )
        return Timing.of(output[0, len(task.prompt) :].tolist(), started, arrivals.times)


class LlamaCppPeer:
    def __init__(self, setup: Setup, gguf: Path, context: int) -> None:
        from llama_cpp import Llama  # optional

        self._setup = setup
        threads = torch.get_num_threads()
        with hub.reading(f"{gguf} in llama.cpp"):
            self._model = Llama(
                str(gguf),
                n_ctx=context,
                n_threads=threads,
                n_threads_batch=threads,
                n_gpu_layers=0 if setup.hardware.kind == "cpu" else -1,
                last_n_tokens_size=context,
                verbose=False,
            )

    def run(self, request: dict[str, Any]) -> Timing:
        task, end_tokens = _task(request, self._setup)
        sampling = task.sampling
        self._model.reset()
        self._model.set_seed(sampling.seed % 2**32)
        tokens, arrivals, started = [], [], time.perf_counter()
        for token in self._model.generate(
            task.prompt,
            temp=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            typical_p=sampling.typical_p,
            repeat_penalty=sampling.repetition_penalty,
        ):
            tokens.append(token)
            arrivals.append(time.perf_counter())
            if token in end_tokens or len(tokens) == task.max_tokens:
                break
        return Timing.of(tokens, started, arrivals)
