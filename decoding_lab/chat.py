"""A conversation's next turn, within the model's context."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from decoding.protocol import LabError
from decoding_lab.lab import Lab, backend_of
from decoding_lab.records import Message
from decoding_lab.settings import Request
from decoding_lab.validation import parse


@dataclass(frozen=True)
class Turn:
    request: dict[str, Any]
    forgotten: int  # how many of the oldest messages the model does not see
    notice: str | None


def fit_history(lab: Lab, messages: Sequence[Message], settings: Mapping[str, Any]) -> Turn:
    """Drops the oldest exchanges until the answer has room, unless a window slides over them.

    `messages` end with the question.
    """
    if not messages or not messages[-1]["content"].strip():
        raise LabError("The message is empty. Give the model something to answer.")
    last = parse(Request, {"with_prompt": True, **settings, "messages": messages[-1:]})
    if (size := backend_of(lab).measure(last)) is None:
        return Turn({**settings, "messages": list(messages)}, 0, None)
    flags, limit = backend_of(lab).setup.flags, size[1]
    slides = flags.enable_streaming
    room = (
        flags.start_size + flags.recent_size
        if slides
        else limit - min(last.max_new_tokens, limit // 2)
    )

    def fits(start: int) -> bool:
        size = backend_of(lab).measure(last.model_copy(update={"messages": messages[start:]}))
        return size is None or size[0] <= room

    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    start = 0 if fits(0) else starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
    notice = (
        f"The model no longer sees the first {start} messages: its context holds {limit:,} tokens."
    )
    if slides:
        notice = (
            f"The model sees only its first {flags.start_size} and last {flags.recent_size:,} "
            f"tokens: the first {start} messages are wholly or partly out of sight."
        )
    request = {**settings, "messages": list(messages if slides else messages[start:])}
    return Turn(request, start, notice if start else None)
