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
    """Drops the oldest exchanges until the answer has room. `messages` end with the question."""
    if not messages or not messages[-1]["content"].strip():
        raise LabError("The message is empty. Give the model something to answer.")
    last = parse(Request, {"with_prompt": True, **settings, "messages": messages[-1:]})
    if (size := backend_of(lab).measure(last)) is None:
        return Turn({**settings, "messages": list(messages)}, 0, None)
    limit = size[1]
    longest_prompt = limit - min(last.max_new_tokens, limit // 2)

    def fits(start: int) -> bool:
        size = backend_of(lab).measure(last.model_copy(update={"messages": messages[start:]}))
        return size is None or size[0] <= longest_prompt

    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    start = 0 if fits(0) else starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
    notice = (
        f"The model no longer sees the first {start} messages: its context holds {limit:,} tokens."
    )
    request = {**settings, "messages": list(messages[start:])}
    return Turn(request, start, notice if start else None)
