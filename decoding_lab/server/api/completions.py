"""One call to a completions route, from its body to its last byte."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, suppress

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from decoding_lab.backends.protocol import Run
from decoding_lab.lab import backend_of
from decoding_lab.records import Record
from decoding_lab.results.figures import model_name
from decoding_lab.server.api.errors import ApiError, as_api_error, error_body, error_response
from decoding_lab.server.api.fields import read_call
from decoding_lab.server.api.pump import Pump
from decoding_lab.server.api.replies import Reply
from decoding_lab.server.host import Host

BODY_BYTES = 4_000_000
MOST_ANSWERS = 256  # running or waiting
STALL_SECONDS = 30  # for a client to send its body, or to take a chunk
SHUTDOWN_CHECK_SECONDS = 1  # a pass over a long prompt can outlast a shutdown
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(f"The body is over the limit of {BODY_BYTES:,} bytes.", 413)
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body did not arrive within {STALL_SECONDS} seconds.", 408) from None
    return bytes(body)


def _raise_any_error(runs: Sequence[Run]) -> None:
    if error := next((run.error for run in runs if run.error), None):
        raise as_api_error(error, 500)


async def _states(runs: Sequence[Run], news: asyncio.Event) -> AsyncIterator[list[Record]]:
    """The records whenever there is news, until all are final."""
    while True:
        try:
            async with asyncio.timeout(SHUTDOWN_CHECK_SECONDS):
                await news.wait()
        except TimeoutError:
            _raise_any_error(runs)
            continue
        news.clear()
        records = [run.record(is_final=run.is_done) for run in runs]
        _raise_any_error(runs)
        yield records
        if all(record["finish_reason"] for record in records):
            return


async def _send_whole(
    request: Request, send: Send, reply: Reply, states: AsyncIterator[list[Record]]
) -> None:
    try:
        *_, records = [state async for state in states]
        response = Response(json.dumps(reply.whole(records)), media_type="application/json")
    except ApiError as error:
        response = error_response(error)
    await response(request.scope, request.receive, send)


async def _send_events(
    request: Request, send: Send, reply: Reply, states: AsyncIterator[list[Record]]
) -> None:
    async def emit(*events: str, more: bool = True) -> None:
        body = "".join(f"data: {event}\n\n" for event in events).encode()
        async with asyncio.timeout(STALL_SECONDS):
            await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    try:
        async for records in states:
            await emit(*map(json.dumps, reply.chunks(records)))
    except ApiError as error:
        await emit(json.dumps(error_body(error)))
    await emit("[DONE]", more=False)


class Completions:
    def __init__(self, host: Host) -> None:
        self.answers = 0  # changed only on the event loop
        self._host = host
        self._pump = Pump()

    def _reserve(self, count: int) -> None:
        if count > 0 and self.answers + count > MOST_ANSWERS:
            raise ApiError(f"The server has {MOST_ANSWERS} answers under way. Try again.", 429)
        self.answers += count

    async def serve(self, request: Request, send: Send, is_chat: bool) -> None:
        """Raises, for a mistake, before any of the response is sent."""
        with ExitStack() as stack, suppress(ClientDisconnect):
            self._reserve(1)
            stack.callback(self._reserve, -1)
            body = await _read_body(request)
            call = await run_in_threadpool(read_call, body, is_chat, self._host.defaults)
            self._reserve(len(call.requests) - 1)
            stack.callback(self._reserve, 1 - len(call.requests))
            backend = backend_of(stack.enter_context(self._host.borrow()))
            runs: list[Run] = []

            def start() -> None:
                for begin in [backend.plan(asked) for asked in call.requests]:
                    runs.append(begin())
                    stack.callback(runs[-1].cancel)

            await run_in_threadpool(start)
            loop, news = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with suppress(RuntimeError):  # the server has stopped
                    loop.call_soon_threadsafe(news.set)

            self._pump.watch(backend, runs, wake, wants_progress=call.options.stream)
            respond = _send_events if call.options.stream else _send_whole
            reply = Reply(call, model_name(backend.description))
            answering = asyncio.create_task(respond(request, send, reply, _states(runs, news)))
            leaving = asyncio.ensure_future(request.receive())  # all that can come is a disconnect
            stack.callback(answering.cancel)
            stack.callback(leaving.cancel)
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                with suppress(OSError):  # the client left, or stopped reading
                    answering.result()
