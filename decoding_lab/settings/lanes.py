"""Lanes: requests that share a prompt and a seed, and are answered to be compared."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from decoding.protocol import LabError
from decoding_lab.backends.protocol import Backend
from decoding_lab.backends.streams import Stream, follow
from decoding_lab.settings.request import Request, overlay
from decoding_lab.settings.seeds import draw_seed
from decoding_lab.settings.validation import parse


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
    backend: Backend, requests: Sequence[Mapping[str, Any]], cancel: threading.Event | None = None
) -> list[Stream]:
    """Every lane is checked before any runs. Each is timed from when its prompt has been read,
    as the later ones find that prompt in the cache."""
    starts = check_lanes(requests, lambda request: backend.plan(request, len(requests) > 1))
    return [follow(backend, start, cancel) for start in starts]
