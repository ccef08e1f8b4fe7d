"""One request on its way through the engine, seen as a growing record."""

from __future__ import annotations

import threading
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, cast

from decoding import trace
from decoding_lab.planning import Plan
from decoding_lab.records import Candidate, Record, Token, blank_record
from decoding_lab.settings import Settings
from decoding_lab.text_stream import TextStream, TokenNames
from decoding_lab.validation import explain

if TYPE_CHECKING:
    from decoding_lab.model_setup import Loaded
    from models.checkpoint import Checkpoint


def stream_records(
    plan: Plan, checkpoint: Checkpoint, loaded: Loaded, cancel: threading.Event | None
) -> Generator[Record, None, None]:
    generation = _Generation(plan, checkpoint, loaded)
    engine, job = loaded.decoder.engine, generation.job
    try:
        yield generation.record(is_final=False)
        while not job.done:
            if cancel is not None and cancel.is_set():
                engine.cancel(job)
            if generation.has_news:
                yield generation.record(is_final=False)
            elif not job.done:
                engine.advance()
        yield generation.record(is_final=True)
    finally:
        engine.cancel(job)


class _Generation:
    def __init__(self, plan: Plan, checkpoint: Checkpoint, loaded: Loaded) -> None:
        request = plan.request
        self._plan = plan
        self._names = TokenNames(checkpoint.tokenizer, plan.task.prompt)
        self._model = loaded.description
        self._settings = request.model_dump(mode="json", include=set(Settings.model_fields))
        self._text = TextStream(
            checkpoint.tokenizer,
            [] if request.with_prompt else plan.task.prompt,
            request.stop or [],
            checkpoint.end_tokens,
            request.ignore_eos,
        )
        self._tokens: list[Token] = []
        self._reported = 0
        self._clock = loaded.decoder.clock
        self.job, self._answer = loaded.decoder.start(plan.task, self._text.add)

    @property
    def has_news(self) -> bool:
        return len(self._answer.trace) > self._reported

    def record(self, is_final: bool) -> Record:
        request, answer = self._plan.request, self._answer
        traces = answer.trace[:]  # another thread may be adding to it
        self._reported = len(traces)
        record = blank_record(dict(self._model), dict(self._settings), len(self._plan.task.prompt))
        if request.messages is not None:
            record["messages"] = request.messages
        else:
            record["prompt"] = request.prompt or ""
        record["text"] = self._text.final_text() if is_final else self._text.settled_text()
        record["token_ids"] = answer.tokens[: len(traces)]
        record["warnings"] = list(self._plan.warnings)
        self._count(record, traces)
        if request.top_logprobs:
            fresh = range(len(self._tokens), len(traces))
            self._tokens += [self._token(traces[i], self._text.pieces[i]) for i in fresh]
            record["tokens"] = self._tokens[:]
        if is_final and (error := self.job.error):
            record["finish_reason"] = "error"
            record["error"] = explain(error)[0]
        elif is_final:
            record["finish_reason"] = answer.finish_reason or "cancelled"
        return record

    def _count(self, record: Record, traces: list[trace.TokenTrace]) -> None:
        answer, stats = self._answer, record["stats"]
        sampled = traces[len(self._plan.task.prefix) :]
        ended = traces[-1].time if answer.finish_reason and traces else self._clock()
        read = stats["prompt_tokens"] - 1
        stats["cached_prompt_tokens"] = (
            read if answer.is_warm else min(self.job.copied_tokens, read)
        )
        stats["new_tokens"] = len(traces)
        stats["seconds"] = ended - self._answer.started
        stats["target_passes"] = answer.rounds
        stats["drafted"], stats["accepted"] = answer.drafted, answer.accepted
        stats["shared_engine"] = self.job.had_company
        if sampled:
            stats["first_token_seconds"] = sampled[0].time - self._answer.started
            if span := sampled[-1].time - sampled[0].time:
                stats["tokens_per_second"] = (len(sampled) - 1) / span

    def _candidate(self, candidate: trace.Candidate) -> Candidate:
        fields: dict[str, Any] = {"id": candidate.id, "text": self._names[candidate.id]}
        return cast(Candidate, fields | vars(candidate))

    def _token(self, token: trace.TokenTrace, text: str) -> Token:
        explanation = token.explanation
        assert explanation is not None
        return {
            **self._candidate(explanation.chosen),
            "text": text,
            "top": list(map(self._candidate, explanation.top)),
            "promoted": list(map(self._candidate, explanation.promoted)),
            "entropy": explanation.entropy,
            "runner_up": explanation.runner_up,
            "margin": explanation.margin,
            "origin": token.origin,
            "seconds": token.time - self._answer.started,
            "round": token.round,
            "draft_length": token.draft_length,
            "rejected": [{"id": id_, "text": self._names[id_]} for id_ in token.rejected],
        }
