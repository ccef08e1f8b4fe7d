"""How updates and answers reach the browser. The other end is `static/channel.js`."""

import json
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from itertools import count
from typing import Any

from decoding.protocol import log_if_unexpected
from decoding_lab.records import Record
from decoding_lab.results.figures import figures_of, model_label, speed_line, vocabulary_of
from decoding_lab.settings.validation import message_of

UPDATE_SECONDS = 0.3  # on a laptop, the browser draws on the model's own cores
PAUSE_FOR_EACH_BUSY_SECOND = 30  # updates that grow costly come less often
RECENT_MESSAGES = 3
LARGEST_EXACT_NUMBER = 2**53
REPLACED_FIELDS = ("stats", "finish_reason", "error", "reasoning_content")  # the others grow

Updates = Generator[Any, None, None]


def ticks(work: Callable[[threading.Event], None]) -> Generator[None, None, None]:
    """Runs `work` on a thread, so that it never waits for the browser.

    Yields whenever an update is due, and once more at the end. Closing this sets `work`'s event.
    """
    stop = threading.Event()
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work(stop)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        pause = UPDATE_SECONDS / 6
        while not wait([outcome], pause).done:
            started = time.perf_counter()
            yield
            busy = time.perf_counter() - started
            pause = min(max(UPDATE_SECONDS, busy * PAUSE_FOR_EACH_BUSY_SECOND), 1)
        outcome.result()
        yield
    finally:
        stop.set()


def _shown(record: Record) -> dict[str, Any]:
    """The figures and names that the page shows for a record. They are not saved with it."""
    model = record["model"]
    names = {"model": model_label(model), "vocabulary": vocabulary_of(model)}
    return {"figures": figures_of(record), "summary": speed_line(record), **names}


def for_browser(record: Record) -> dict[str, Any]:
    settings, seed = record["settings"], record["settings"].get("seed")
    if isinstance(seed, int) and seed >= LARGEST_EXACT_NUMBER:
        settings = {**settings, "seed": str(seed)}  # JavaScript would round it
    return {**record, "settings": settings, "shown": _shown(record)}


def change(before: Record | None, record: Record) -> dict[str, Any]:
    """What `record` adds to an earlier state of itself."""
    if before is None:
        return for_browser(record)
    known = len(before["token_ids"])
    return {
        "text": record["text"][len(before["text"]) :],
        "token_ids": record["token_ids"][known:],
        "tokens": record.get("tokens", [])[known:],
        "shown": _shown(record),
        **{name: record.get(name) for name in REPLACED_FIELDS if name in record},
    }


def _failure(error: Exception) -> str:
    log_if_unexpected(error, "in a request from the page")
    return message_of(error)


def deliver(call: str, start: Callable[[], Updates]) -> Iterator[dict[str, Any]]:
    """Values for the tab's component. An update of None only lets Gradio notice a Stop.

    The browser may skip a value, so each holds the last few messages; Gradio sends what is new.
    """
    recent: dict[str, str] = {}
    numbers = count()

    def value(**message: Any) -> dict[str, Any]:
        if message:
            number = next(numbers)
            recent[str(number)] = json.dumps(message, separators=(",", ":"))
            recent.pop(str(number - RECENT_MESSAGES), None)
        return {"call": call, "recent": dict(recent)}

    try:
        with closing(start()) as updates:
            for update in updates:
                yield value() if update is None else value(update=update)
    except Exception as error:
        yield value(done=True, error=_failure(error))
    else:
        yield value(done=True)


def reply(answer: Callable[[], Any]) -> str:
    try:
        return json.dumps({"answer": answer()})
    except Exception as error:
        return json.dumps({"error": _failure(error)})
