"""The streams that use the model: lanes, and a turn of the chat.

They take and yield only what pickles, as ZeroGPU runs them in a forked worker.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import takewhile
from typing import Any

from decoding.protocol import LabError
from decoding_lab.backends import fit_history, interleave, open_lanes, open_stream
from decoding_lab.records import Message, Record
from decoding_lab.results.comparison import COMPARISON_FORMAT
from decoding_lab.results.reasoning import parts_of
from decoding_lab.server.host import Host
from decoding_lab.server.page.channel import Updates, change, ticks
from decoding_lab.server.page.markdown import render_answer
from decoding_lab.settings.lanes import lane_requests
from decoding_lab.settings.request import overlay

MOST_LANES = 12  # in one run, which may be a sweep
ALTERNATIVES = 6


def lane_defaults(host: Host) -> dict[str, Any]:
    """Lanes are traced, where the back end can."""
    return {"top_logprobs": ALTERNATIVES if host.first_flags.is_built_in else 0, **host.defaults}


def _requests(
    shared: Mapping[str, Any], lanes: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    if not isinstance(lanes, list) or len(lanes) > MOST_LANES:
        raise LabError(f"A run takes a list of at most {MOST_LANES} lanes.")
    return lane_requests(shared, lanes)


def compare(
    host: Host,
    prompt: str,
    lanes: Sequence[Mapping[str, Any]],
    settings: Mapping[str, Any],
    is_awaited: Callable[[], bool],
) -> dict[str, Any]:
    """For `gradio_client`."""
    requests = _requests({**overlay(host.defaults, settings), "prompt": prompt}, lanes)
    with host.borrow() as backend:
        streams = open_lanes(backend, requests)
        with closing(interleave(streams, together=False)) as states:
            records = dict(takewhile(lambda _: is_awaited(), states))
    return {"format": COMPARISON_FORMAT, "lanes": list(records.values())}


def run_lanes(host: Host, lanes: Sequence[Mapping[str, Any]], together: bool) -> Updates:
    """Each update lists (lane, change) pairs."""
    requests = _requests(lane_defaults(host), lanes)
    latest: dict[int, Record] = {}
    sent: dict[int, Record] = {}

    def work(stop: threading.Event) -> None:
        with host.borrow() as backend:
            for lane, record in interleave(open_lanes(backend, requests, stop), together):
                latest[lane] = record

    with closing(ticks(work)) as moments:
        for _ in moments:
            fresh = {n: record for n, record in latest.copy().items() if record is not sent.get(n)}
            yield [(n, change(sent.get(n), record)) for n, record in fresh.items()] or None
            sent |= fresh


def run_chat(host: Host, messages: list[Message], settings: Mapping[str, Any]) -> Updates:
    state: dict[str, Any] = {}
    sent = None

    def work(stop: threading.Event) -> None:
        with host.borrow() as backend:
            turn = fit_history(backend, messages, overlay(host.defaults, settings))
            state["forgotten"] = {"turns": turn.forgotten, "notice": turn.notice}
            for record in open_stream(backend, turn.request, stop):
                state["record"] = record

    with closing(ticks(work)) as moments:
        for _ in moments:
            if (record := state.get("record")) is None or record is sent:
                yield None
                continue
            html = render_answer(parts_of(record))
            yield {"change": change(sent, record), "html": html, "forgotten": state["forgotten"]}
            sent = record
