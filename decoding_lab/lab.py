"""The one door to the engine, for Python and for every front end."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from decoding.protocol import LabError
from decoding_lab.backends.protocol import Backend, Prepared, Run, draw_seed
from decoding_lab.model_settings import ModelSettings
from decoding_lab.records import Record
from decoding_lab.settings import Request, overlay
from decoding_lab.validation import parse

if TYPE_CHECKING:
    from decoding_lab.backends.setup import Loaded, Setup

Stream = Generator[Record, None, None]


class Lab:
    """A loaded model, and its draft. Threads may share one, and their requests then share passes.

    A mistake raises `LabError` before any work starts. A failure midway gives a record whose
    `finish_reason` is `error`, with the text so far.
    """

    def __init__(self, **flags: Any) -> None:
        """Takes the model flags, such as `base_model`, `draft_base_model` and `dtype`."""
        self._backend = prepare(parse(ModelSettings, flags)).load()

    @property
    def model(self) -> dict[str, Any]:
        """The model flags as resolved, and the device."""
        return dict(self._backend.description)

    def generate(self, prompt: str | None = None, **settings: Any) -> Record:
        """Answer `prompt`, or `messages`, under the request settings."""
        return last(self.stream(prompt, **settings))

    def stream(
        self, prompt: str | None = None, *, cancel: threading.Event | None = None, **settings: Any
    ) -> Generator[Record, None, None]:
        """Yield the record as it grows; each `text` extends the one before.

        The last has a `finish_reason`. Closing the stream, or setting `cancel`, stops the model.
        """
        start = self._backend.plan(parse(Request, {"prompt": prompt, **settings}))
        return _follow(self._backend, start, cancel)

    def compare(
        self, prompt: str | None = None, lanes: Sequence[Mapping[str, Any]] = (), **settings: Any
    ) -> list[Record]:
        """A record for each lane, whose settings override the shared ones.

        Lanes share a seed, and run one at a time so that their timings compare.
        """
        requests = lane_requests({"prompt": prompt, **settings}, lanes)
        return [last(stream) for stream in open_lanes(self, requests)]


def _follow(backend: Backend, start: Callable[[], Run], cancel: threading.Event | None) -> Stream:
    run, reported = start(), 0
    try:
        yield run.record(is_final=False)
        while not run.is_done:
            if cancel is not None and cancel.is_set():
                run.cancel()
            if run.progress > reported:
                reported = run.progress
                yield run.record(is_final=False)
            elif not run.is_done:
                backend.advance()
        yield run.record(is_final=True)
    finally:
        run.cancel()


def prepare(flags: ModelSettings) -> Prepared:
    # torch and transformers take seconds to import, which `--help` and a typo should not wait for.
    if flags.vllm_url:
        from decoding_lab.backends.remote import Remote

        return Remote(flags)
    if flags.use_vllm:
        from decoding_lab.backends.vllm_engine import Vllm

        return Vllm(flags)
    from decoding_lab.backends.setup import Setup

    return Setup(flags)


def load_lab(setup: Prepared) -> Lab:
    """For front ends, which check their requests against `setup` before the weights load."""
    lab = Lab.__new__(Lab)
    lab._backend = setup.load()
    return lab


def backend_of(lab: Lab) -> Backend:
    return lab._backend


def lab_parts(lab: Lab) -> tuple[Setup, Loaded]:
    """For front ends that report on the built-in engine's own models."""
    assert lab._backend.setup.flags.is_built_in
    loaded = cast("Loaded", lab._backend)
    return loaded.setup, loaded


def last(stream: Iterable[Record]) -> Record:
    return deque(stream, maxlen=1).pop()


def lane_requests(
    shared: Mapping[str, Any], lanes: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    if not lanes or not all(isinstance(lane, Mapping) for lane in lanes):
        raise LabError("lanes must list the settings of each lane, as in [{}, {'temperature': 1}].")
    seed = draw_seed() if shared.get("seed") is None else shared["seed"]
    requests = [overlay(shared, lane) for lane in lanes]
    return [{**r, "seed": seed if r.get("seed") is None else r["seed"]} for r in requests]


def check_lanes(
    requests: Sequence[Mapping[str, Any]], check: Callable[[Request], Any]
) -> list[Any]:
    """`check` of each request. Among several, a mistake is named by its lane."""
    results = []
    for number, request in enumerate(requests, 1):
        try:
            results.append(check(parse(Request, request)))
        except LabError as error:
            raise LabError(f"Lane {number}: {error}" if len(requests) > 1 else error) from None
    return results


def open_lanes(
    lab: Lab, requests: Sequence[Mapping[str, Any]], cancel: threading.Event | None = None
) -> list[Stream]:
    """Every lane is checked before any runs. Each is timed from when its prompt has been read,
    as the later ones find that prompt in the cache."""
    starts = check_lanes(requests, lambda request: lab._backend.plan(request, len(requests) > 1))
    return [_follow(lab._backend, start, cancel) for start in starts]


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
