"""The one door to the engine, for Python and for every front end."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from decoding_lab.backends.protocol import Backend, Prepared
from decoding_lab.backends.streams import follow, last
from decoding_lab.records import Record
from decoding_lab.settings.lanes import lane_requests, open_lanes
from decoding_lab.settings.model_flags import ModelSettings
from decoding_lab.settings.request import Request
from decoding_lab.settings.validation import parse

if TYPE_CHECKING:
    from decoding_lab.backends.built_in.backend import BuiltIn


class Lab:
    """A loaded model, and its draft. Threads may share one, and their requests then share passes.

    A mistake raises `LabError` before any work starts. A failure midway gives a record whose
    `finish_reason` is `error`, with the text so far.
    """

    def __init__(self, **flags: Any) -> None:
        """Takes the model flags, such as `base_model`, `draft_base_model` and `dtype`."""
        self._backend = prepare(parse(ModelSettings, flags)).load()
        for warning in self._backend.warnings:
            warnings.warn(warning, stacklevel=2)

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
        return follow(self._backend, start, cancel)

    def compare(
        self, prompt: str | None = None, lanes: Sequence[Mapping[str, Any]] = (), **settings: Any
    ) -> list[Record]:
        """A record for each lane, whose settings override the shared ones.

        Lanes share a seed, and run one at a time so that their timings compare.
        """
        requests = lane_requests({"prompt": prompt, **settings}, lanes)
        return [last(stream) for stream in open_lanes(self._backend, requests)]


def prepare(flags: ModelSettings) -> Prepared:
    # torch and transformers take seconds to import, which `--help` and a typo should not wait for.
    if flags.vllm_url:
        from decoding_lab.backends.remote import Remote

        return Remote(flags)
    if flags.use_vllm:
        from decoding_lab.backends.vllm_engine import Vllm

        return Vllm(flags)
    from decoding_lab.backends.built_in.setup import Setup

    return Setup(flags)


def load_lab(setup: Prepared) -> Lab:
    """For front ends, which check their requests against `setup` before the weights load."""
    lab = Lab.__new__(Lab)
    lab._backend = setup.load()
    return lab


def backend_of(lab: Lab) -> Backend:
    return lab._backend


def built_in(lab: Lab) -> BuiltIn:
    """For front ends that report on the built-in engine's own models."""
    assert lab._backend.setup.flags.is_built_in
    return cast("BuiltIn", lab._backend)
