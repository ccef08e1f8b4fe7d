"""Answers as streams of growing records. Whoever reads one moves the back end on."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence

from decoding_lab.backends.protocol import Backend, Run
from decoding_lab.records import Record

Stream = Generator[Record, None, None]


def follow(backend: Backend, start: Callable[[], Run], cancel: threading.Event | None) -> Stream:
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


def last(stream: Iterable[Record]) -> Record:
    return deque(stream, maxlen=1).pop()


def interleave(
    streams: Sequence[Stream], together: bool
) -> Generator[tuple[int, Record], None, None]:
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
