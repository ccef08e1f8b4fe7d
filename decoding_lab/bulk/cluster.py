"""Spreads rows over a Ray cluster. Each worker runs the built-in engine; Ray restarts the dead."""

import importlib.util
import logging
import math
import os
from collections.abc import Iterable
from itertools import islice
from typing import Any

from decoding.protocol import LabError, in_brief
from decoding_lab.backends.protocol import Backend, Unavailable
from decoding_lab.bulk.answering import Step, Steps, answer_rows
from decoding_lab.bulk.questions import Questions
from decoding_lab.bulk.rows import Row
from decoding_lab.lab import prepare
from decoding_lab.model_settings import ModelSettings
from decoding_lab.records import Record

BATCHES_IN_A_CHUNK = 2
RETRIES = 3


class Worker:
    def __init__(self, flags: ModelSettings) -> None:
        self._flags = flags
        self._backend: Backend | None = None

    def answer(self, rows: list[Row], questions: Questions) -> list[tuple[Row, Record]]:
        self._backend = self._backend or prepare(self._flags).load()
        steps = answer_rows(self._backend, rows, questions)
        return [pair for step in steps for pair in step.finished]


def _shares(nodes: list[dict[str, float]], workers: int | None, only_cpu: bool) -> tuple[int, Any]:
    """How many workers, and what each takes. By default one for each GPU, or else each node."""
    gpus = 0 if only_cpu else int(sum(node.get("GPU", 0) for node in nodes))
    usable = [node for node in nodes if node.get("GPU" if gpus else "CPU")]
    if not usable:
        raise LabError("The Ray cluster has no node with a CPU.")
    workers = workers or gpus or len(usable)
    if gpus and workers > gpus:
        raise LabError(f"ray_workers is {workers}, and the cluster has {gpus} GPUs.")
    crowding = [node["GPU"] if gpus else math.ceil(workers / len(usable)) for node in usable]
    cpus = min(node.get("CPU", 0) / most for node, most in zip(usable, crowding, strict=True))
    return workers, {"num_cpus": int(cpus), "num_gpus": min(gpus, 1)}


class Cluster:
    def __init__(self, address: str, workers: int | None, flags: ModelSettings) -> None:
        if not flags.is_built_in or flags.gpus:
            raise LabError(
                "ray_address places the built-in engine itself. Leave gpus and vLLM out."
            )
        if not importlib.util.find_spec("ray"):
            raise LabError("--ray_address needs the ray extra: pip install '.[ray]'.")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if address == "local":  # Ray's switch, on any system, for listening on loopback alone
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        import ray

        local = {"include_dashboard": False}
        try:
            ray.init(
                address,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **(local if address == "local" else {}),
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise LabError(f"Cannot join the Ray cluster at {address}: {error}") from None
        self._ray, self._flags, self._workers = ray, flags.with_absolute_paths(), workers

    def answer(self, rows: Iterable[Row], questions: Questions) -> Steps:
        ray, flags = self._ray, self._flags
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, resources = _shares(nodes, self._workers, flags.only_cpu)
        remote = ray.remote(max_restarts=-1, max_task_retries=RETRIES, **resources)(Worker)
        pool = ray.util.ActorPool([remote.remote(flags) for _ in range(count)])
        waiting, size = iter(rows), BATCHES_IN_A_CHUNK * flags.max_batch_size
        in_flight = 0
        while True:
            while pool.has_free() and (chunk := list(islice(waiting, size))):
                pool.submit(lambda worker, chunk: worker.answer.remote(chunk, questions), chunk)
                in_flight += len(chunk)
            if not pool.has_next():
                return
            try:
                finished = pool.get_next_unordered(timeout=1)
            except ray.exceptions.RayTaskError as error:
                raise LabError(f"On a Ray worker: {error.cause}") from None
            except TimeoutError:
                finished = []
            except ray.exceptions.RayError as error:
                raise Unavailable(f"Ray failed: {in_brief(error)}") from None
            in_flight -= len(finished)
            yield Step(finished, in_flight)

    def close(self) -> None:
        self._ray.shutdown()
