"""`use_vllm`, with vLLM itself replaced: it needs a GPU, or a build of its own."""

import importlib.machinery
import json
import sys
from types import ModuleType, SimpleNamespace

import pytest

from decoding_lab import Lab
from decoding_lab.cli import run
from tests.oracles import chat_tokens
from tests.tiny import make_model, save_adapter


class Engine:
    """Answers `a` for each token."""

    model_config = SimpleNamespace(max_model_len=512)

    def __init__(self):
        self.added, self.left = [], {}

    def add_request(self, request_id, prompt, params, lora_request=None):
        self.added.append((prompt, params, lora_request))
        self.left[request_id] = params["max_tokens"]

    def abort_request(self, request_ids):
        for name in request_ids:
            del self.left[name]

    def step(self):
        piece = SimpleNamespace(text="a", token_ids=[9], finish_reason="length")
        steps = [
            SimpleNamespace(request_id=name, outputs=[piece], finished=n == 1)
            for name, n in self.left.items()
        ]
        self.left = {name: left - 1 for name, left in self.left.items() if left > 1}
        return steps


@pytest.fixture
def vllm(monkeypatch):
    module = ModuleType("vllm")
    module.__spec__ = importlib.machinery.ModuleSpec("vllm", None)
    module.arguments, module.llm_engine, module.SamplingParams = {}, Engine(), dict
    module.LLM = lambda **arguments: module.arguments.update(arguments) or module
    module.sampling_params = SimpleNamespace(RequestOutputKind=SimpleNamespace(DELTA="delta"))
    monkeypatch.setitem(sys.modules, "vllm", module)
    monkeypatch.setitem(sys.modules, "vllm.lora.request", SimpleNamespace(LoRARequest=lambda *a: a))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return module


def test_flags_and_settings_are_mapped(vllm, base, draft, tmp_path, capsys):
    adapter = save_adapter(tmp_path, make_model())
    flags = ["--use_vllm", "--base_model", base, "--lora_model", adapter, "--gpus", "2,3"]
    flags += ["--draft_base_model", draft, "--speculative_sampling", "--draft_k", "6"]
    assert run(["generate", "Why?", "--json", "--max_new_tokens", "3", "--stop", "x", *flags]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["text"], record["token_ids"], record["warnings"]) == ("aaa", [9] * 3, [])
    speculation = {"method": "draft_model", "model": draft, "num_speculative_tokens": 6}
    wanted = {"tensor_parallel_size": 2, "max_lora_rank": 8, "speculative_config": speculation}
    assert wanted.items() <= vllm.arguments.items()
    ((prompt, params, lora),) = vllm.llm_engine.added
    assert (prompt["prompt_token_ids"], lora[2]) == (chat_tokens(base, "Why?"), adapter)
    assert (params["top_k"], params["stop"], params["seed"]) == (
        40,
        ["x"],
        record["settings"]["seed"],
    )


def test_closing_a_stream_aborts_its_request(vllm, base):
    stream = Lab(base_model=base, use_vllm=True).stream("Why?")
    next(record for record in stream if record["text"])
    assert vllm.llm_engine.left
    stream.close()
    assert not vllm.llm_engine.left


def test_the_context_and_the_memory_share(vllm, base):
    record = Lab(base_model=base, use_vllm=True).generate("Why?", preset="neutral")
    assert vllm.arguments["max_model_len"] == -1 and "gpu_memory_utilization" not in vllm.arguments
    assert record["stats"]["new_tokens"] == 512 - len(chat_tokens(base, "Why?"))
    Lab(base_model=base, use_vllm=True, vllm_max_model_len=99, vllm_gpu_memory_utilization=0.5)
    assert {"max_model_len": 99, "gpu_memory_utilization": 0.5}.items() <= vllm.arguments.items()
