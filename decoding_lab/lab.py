"""The one door to the engine, for Python and for every front end."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from decoding.protocol import LabError
from decoding_lab.generation import stream_records
from decoding_lab.model_settings import ModelSettings
from decoding_lab.planning import draw_seed, make_plan
from decoding_lab.records import Record
from decoding_lab.settings import Request
from decoding_lab.validation import parse

if TYPE_CHECKING:
    from decoding_lab.model_setup import Loaded, Setup

Stream = Generator[Record, None, None]


class Lab:
    """A loaded model, and its draft. Threads may share one, and their requests then share passes.

    A mistake raises `LabError` before any work starts. A failure midway gives a record whose
    `finish_reason` is `error`, with the text so far.
    """

    def __init__(self, **flags: Any) -> None:
        """Takes the model flags, such as `base_model`, `draft_base_model` and `dtype`."""
        self._load(prepare(parse(ModelSettings, flags)))

    def _load(self, setup: Setup) -> None:
        self._setup = setup
        self._loaded = setup.load()

    @property
    def model(self) -> dict[str, Any]:
        """The model flags as resolved, and the device."""
        return dict(self._loaded.description)

    def generate(self, prompt: str | None = None, **settings: Any) -> Record:
        """Answer `prompt`, or `messages`, under the request settings."""
        return last(self.stream(prompt, **settings))

    def stream(
        self, prompt: str | None = None, *, cancel: threading.Event | None = None, **settings: Any
    ) -> Generator[Record, None, None]:
        """Yield the record as it grows; each `text` extends the one before.

        The last has a `finish_reason`. Closing the stream, or setting `cancel`, stops the model.
        """
        return self._open({"prompt": prompt, **settings}, cancel, starts_warm=False)

    def _open(
        self, request: Mapping[str, Any], cancel: threading.Event | None, starts_warm: bool
    ) -> Stream:
        plan = make_plan(parse(Request, request), self._setup, self._loaded)
        plan = replace(plan, task=replace(plan.task, starts_warm=starts_warm))
        return stream_records(plan, self._setup.target, self._loaded, cancel)

    def compare(
        self, prompt: str | None = None, lanes: Sequence[Mapping[str, Any]] = (), **settings: Any
    ) -> list[Record]:
        """A record for each lane, whose settings override the shared ones.

        Lanes share a seed, and run one at a time so that their timings compare.
        """
        requests = lane_requests({"prompt": prompt, **settings}, lanes)
        return [last(stream) for stream in open_lanes(self, requests)]


def prepare(flags: ModelSettings) -> Setup:
    # torch and transformers take seconds to import, which `--help` and a typo should not wait for.
    from decoding_lab.model_setup import Setup

    return Setup(flags)


def load_lab(setup: Setup) -> Lab:
    """For front ends, which check their requests against `setup` before the weights load."""
    lab = Lab.__new__(Lab)
    lab._load(setup)
    return lab


def lab_parts(lab: Lab) -> tuple[Setup, Loaded]:
    """For front ends that report on the models themselves."""
    return lab._setup, lab._loaded


def last(stream: Iterable[Record]) -> Record:
    return deque(stream, maxlen=1).pop()


def lane_requests(
    shared: Mapping[str, Any], lanes: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    if not lanes or not all(isinstance(lane, Mapping) for lane in lanes):
        raise LabError("lanes must list the settings of each lane, as in [{}, {'temperature': 1}].")
    seed = draw_seed() if shared.get("seed") is None else shared["seed"]
    requests = [{**shared, **lane} for lane in lanes]
    return [{**r, "seed": seed if r.get("seed") is None else r["seed"]} for r in requests]


def open_lanes(
    lab: Lab, requests: Sequence[Mapping[str, Any]], cancel: threading.Event | None = None
) -> list[Stream]:
    """Every lane is checked before any runs. Each is timed from when its prompt has been read,
    as the later ones find that prompt in the cache."""
    streams = []
    for number, request in enumerate(requests, 1):
        try:
            streams.append(lab._open(request, cancel, starts_warm=len(requests) > 1))
        except LabError as error:
            raise LabError(f"Lane {number}: {error}" if len(requests) > 1 else error) from None
    return streams


def interleave(streams: Sequence[Stream], together: bool) -> Iterator[tuple[int, Record]]:
    """Every state of every stream, with its index: all in one batch, or one after another."""
    waiting = deque(enumerate(streams))
    try:
        while waiting:
            index, stream = waiting[0]
            record = next(stream)
            yield index, record
            if record["finish_reason"]:
                waiting.popleft()
            elif together:
                waiting.rotate(-1)
    finally:
        for stream in streams:
            stream.close()
