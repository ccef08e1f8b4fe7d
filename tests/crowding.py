"""How long a short request takes while one caller hogs the server: `python -m tests.load fairness`.

Flags after that go to `serve`, whose model must have a draft and a context of 16,100 tokens. With
none, the models are tiny and random.
"""

import asyncio
import tempfile
import time
from contextlib import suppress
from statistics import median

import httpx

from tests.tiny import save_model

SHORT = {"prompt": "Why?", "max_tokens": 16, "ignore_eos": True}
ORDINARY = {"prompt": "Tell me more.", "max_tokens": 200, "ignore_eos": True, "stream": True}
ENDLESS = ORDINARY | {"n": 16, "max_tokens": 16_000}
STOPS = [f"{number:~>1000}" for number in range(64)]
MOST_TIMES_SLOWER = 5


async def _read(http, body):
    async with http.stream("POST", "v1/completions", json=body) as response:
        response.raise_for_status()
        async for _ in response.aiter_raw():
            pass


async def _never_read(http, body):
    async with http.stream("POST", "v1/completions", json=body) as response:
        response.raise_for_status()
        await asyncio.Future()


def _loads(tokens_in_prompt):
    """What each of a load's clients does, again and again. It is given a number each time."""
    long = {"max_tokens": 8, "speculative_sampling": True, "drafter": "model", "stream": True}
    return {
        # With the short request, these make 32 jobs.
        "among 32 ordinary jobs": [lambda http, n: _read(http, ORDINARY)] * 31,
        "two calls with n=16 and 16,000 tokens": [lambda http, n: _read(http, ENDLESS)] * 2,
        "two such calls that are never read": [
            lambda http, n: _never_read(http, ENDLESS | {"logprobs": 20})
        ]
        * 2,
        "a draft and a target that read 16,000 tokens": [
            lambda http, n: _read(http, long | {"prompt": str(n) + tokens_in_prompt})
        ],
        "64 stop strings of 1,000 characters, n=16": [
            lambda http, n: _read(http, ENDLESS | {"stop": STOPS})
        ],
    }


async def _seconds(call):
    started = time.perf_counter()
    (await call).raise_for_status()
    return time.perf_counter() - started


async def _measure(url, clients, process):
    async def repeat(client):
        for number in range(10**9):
            await client(http, number)

    async with httpx.AsyncClient(base_url=url, timeout=None) as http:
        tasks = [asyncio.create_task(repeat(client)) for client in clients]
        await asyncio.sleep(3)
        shorts, healths = [], []
        for _ in range(9):
            shorts.append(await _seconds(http.post("v1/completions", json=SHORT)))
            healths.append(await _seconds(http.get("health")))
            await asyncio.sleep(0.3)
        memory = process.memory_info().rss
        for task in tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        while (await http.get("health")).json()["answers"]:
            await asyncio.sleep(0.1)
    return median(shorts), max(shorts), max(healths), memory


def fairness(running_server, flags):
    with tempfile.TemporaryDirectory() as folder:
        if not flags:
            shape = {"max_position_embeddings": 20_000}
            base, draft = (save_model(f"{folder}/{n}", noise=n, **shape) for n in (0, 0.012))
            flags = ["--base_model", base, "--draft_base_model", draft]
        with running_server(*flags) as (url, process):
            usual, ratios = None, []
            # A digit is a token, for the tiny models and for SmolLM2.
            for name, clients in _loads("1234567890" * 1600).items():
                typical, slowest, health, memory = asyncio.run(_measure(url, clients, process))
                usual = usual or typical
                ratios.append(typical / usual)
                print(
                    f"{name}: {typical:.3f} s, {ratios[-1]:.2f} times; slowest {slowest:.3f} s; "
                    f"/health {health:.3f} s; {memory / 1e6:.0f} MB",
                    flush=True,
                )
    assert max(ratios) <= MOST_TIMES_SLOWER
