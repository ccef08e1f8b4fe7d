"""Records in OpenAI's shapes, whole or as chunks. Our `stats` and `warnings` ride along."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from decoding_lab.api.fields import Call
from decoding_lab.records import Candidate, Record, Token

STREAM_OPTIONS = ("include_usage",)


def _entry(token: Candidate, raw: list[int] | None = None) -> dict[str, Any]:
    spelt = raw or list(token["text"].encode())
    return {"token": token["text"], "logprob": token["logprob"], "bytes": spelt}


def _chat_entry(token: Token, count: int) -> dict[str, Any]:
    """The answer's own entries join to its text, in `bytes` as in `token`."""
    others = [_entry(other, other.get("bytes")) for other in token["top"][:count]]
    return {**_entry(token), "top_logprobs": others}


class _Choice:
    """How much of one answer has been sent."""

    def __init__(self) -> None:
        self.has_begun = self.has_ended = False
        self._characters = self._tokens = self._covered = 0

    def take_text(self, record: Record) -> str:
        fresh, self._characters = record["text"][self._characters :], len(record["text"])
        return fresh

    def take_tokens(self, record: Record) -> list[tuple[int, Token]]:
        """The new tokens that the text holds, with their offsets: no end token or stop string."""
        text, taken = record["text"], []
        for token in record["tokens"][self._tokens :]:
            if text.startswith(token["text"], self._covered):
                taken.append((self._covered, token))
                self._covered += len(token["text"])
            elif self._covered + len(token["text"]) > len(text) and not record["finish_reason"]:
                break  # the text may yet come to hold it
            self._tokens += 1
        return taken


class Reply:
    def __init__(self, call: Call, model: str) -> None:
        self._call = call
        self._choices = [_Choice() for _ in call.requests]
        kind = "chat.completion" if call.is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if call.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"{kind}.chunk" if call.is_chat and call.options.stream else kind,
            "created": int(time.time()),
            "model": model,
        }
        self._warnings = []
        if call.options.model not in (None, model):
            self._warnings.append(f"This server has one model, {model}, and that one answered.")
        honoured = STREAM_OPTIONS if call.options.stream else ()
        for name, is_on in call.options.stream_options.items():
            if is_on and name not in honoured:
                self._warnings.append(f"stream_options.{name[:60]} has no effect in this call.")

    def _logprobs(self, choice: _Choice, record: Record) -> dict[str, Any] | None:
        if (count := self._call.alternatives) is None:
            return None
        taken = choice.take_tokens(record)
        tokens = [token for _, token in taken]
        if self._call.is_chat:
            return {"content": [_chat_entry(token, count) for token in tokens], "refusal": None}
        return {
            "tokens": [token["text"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [
                {c["text"]: c["logprob"] for c in [*t["top"][:count], t]} for t in tokens
            ],
            "text_offset": [offset for offset, _ in taken],
        }

    def _news(self, index: int, record: Record) -> dict[str, Any]:
        choice, reason = self._choices[index], record["finish_reason"]
        text = choice.take_text(record)
        news: dict[str, Any] = {
            "index": index,
            "logprobs": self._logprobs(choice, record),
            "finish_reason": reason,
        }
        if not self._call.is_chat:
            news["text"] = text
        else:
            role = {} if choice.has_begun else {"role": "assistant"}
            news["delta" if self._call.options.stream else "message"] = {**role, "content": text}
        if reason:
            news.update(stats=record["stats"], seed=record["settings"]["seed"])
        choice.has_begun, choice.has_ended = True, bool(reason)
        return news

    def _totals(self, records: Sequence[Record]) -> dict[str, Any]:
        prompts = [record["stats"] for record in records[:: self._call.options.n]]
        read = sum(stats["prompt_tokens"] for stats in prompts)
        written = sum(record["stats"]["new_tokens"] for record in records)
        cached = {"cached_tokens": sum(stats["cached_prompt_tokens"] for stats in prompts)}
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        return {"usage": {**usage, "prompt_tokens_details": cached}, **self._ours(records[0])}

    def _ours(self, record: Record) -> dict[str, Any]:
        return {"stats": record["stats"], "warnings": [*self._warnings, *record["warnings"]]}

    def whole(self, records: Sequence[Record]) -> dict[str, Any]:
        choices = [self._news(index, record) for index, record in enumerate(records)]
        return {**self._head, "choices": choices, **self._totals(records)}

    def chunks(self, records: Sequence[Record]) -> list[dict[str, Any]]:
        """What is new since the last call."""
        chunks = []
        for index, (choice, record) in enumerate(zip(self._choices, records, strict=True)):
            if choice.has_ended:
                continue
            is_first, news = not choice.has_begun, self._news(index, record)
            says_more = news.get("text") or news.get("delta", {}).get("content")
            if is_first or says_more or choice.has_ended or any((news["logprobs"] or {}).values()):
                ours: dict[str, Any] = self._ours(record) if choice.has_ended else {}
                chunks.append({**self._head, "choices": [news], **ours})
        has_ended = all(choice.has_ended for choice in self._choices)
        if has_ended and self._call.options.stream_options.get("include_usage"):
            chunks.append({**self._head, "choices": [], **self._totals(records)})
        return chunks
