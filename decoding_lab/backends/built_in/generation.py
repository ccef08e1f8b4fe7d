"""One request on its way through the engine, seen as a growing record."""

from typing import Any, cast

from decoding.engine.decoder import Decoder
from decoding.sampling import trace
from decoding_lab.backends.built_in.planning import Plan
from decoding_lab.backends.text_stream import TextStream, TokenNames
from decoding_lab.records import Candidate, Record, Stats, Token
from decoding_lab.settings.request import opening_record
from decoding_lab.settings.validation import message_of
from models.loading.checkpoint import Checkpoint


class Generation:
    def __init__(
        self, plan: Plan, checkpoint: Checkpoint, decoder: Decoder, model: dict[str, Any]
    ) -> None:
        request = plan.request
        self._plan = plan
        self._names = TokenNames(checkpoint.tokenizer, plan.task.prompt)
        self._model = model
        self._end_tokens = checkpoint.end_tokens
        self._text = TextStream(
            checkpoint.tokenizer,
            plan.task.prompt if plan.encoded.continues_text else [],
            request.stop or [],
            checkpoint.end_tokens,
            request.ignore_eos,
        )
        self._tokens: list[Token] = []
        self._clock = decoder.clock
        self._engine = decoder.engine
        self.job, self._answer = decoder.start(plan.task, self._text.add)

    @property
    def is_done(self) -> bool:
        return self.job.done

    @property
    def error(self) -> Exception | None:
        return self.job.error if self.job.done else self._engine.closed_because

    @property
    def progress(self) -> int:
        return len(self._answer.trace)

    def cancel(self) -> None:
        self._engine.cancel(self.job)

    def record(self, is_final: bool) -> Record:
        request, answer = self._plan.request, self._answer
        count = len(answer.trace)  # another thread may be adding to it
        record = opening_record(request, self._model, self._plan.warnings)
        record["text"] = self._text.final_text() if is_final else self._text.settled_text()
        record["token_ids"] = answer.tokens[:count]
        if self._plan.encoded.starts_in_reasoning:
            record["starts_in_reasoning"] = True
        self._fill_stats(record["stats"], count)
        if request.top_logprobs:
            fresh = range(len(self._tokens), count)
            self._tokens += [self._token(answer.trace[i], self._text.pieces[i]) for i in fresh]
            record["tokens"] = self._tokens[:]
        if is_final and (error := self.job.error):
            record["finish_reason"] = "error"
            record["error"] = message_of(error)
        elif is_final:
            record["finish_reason"] = answer.finish_reason or "cancelled"
        return record

    def _fill_stats(self, stats: Stats, count: int) -> None:
        answer, forced = self._answer, len(self._plan.task.prefix)
        ended = answer.trace[count - 1].time if answer.finish_reason and count else self._clock()
        stats["prompt_tokens"] = len(self._plan.task.prompt)
        read = stats["prompt_tokens"] - 1
        stats["cached_prompt_tokens"] = (
            read if answer.is_warm else min(self.job.copied_tokens, read)
        )
        stats["new_tokens"] = count
        if forced:
            stats["prefix_tokens"] = min(forced, count)
        stats["seconds"] = ended - answer.started
        stats["target_passes"] = answer.rounds
        stats["drafted"], stats["accepted"] = answer.drafted, answer.accepted
        stats["shared_engine"] = self.job.had_company
        if count > forced:
            first = answer.trace[forced].time
            stats["first_token_seconds"] = first - answer.started
            if span := answer.trace[count - 1].time - first:
                stats["tokens_per_second"] = (count - forced - 1) / span

    def _candidate(self, candidate: trace.Candidate) -> Candidate:
        fields: dict[str, Any] = {"id": candidate.id, "text": self._names[candidate.id]}
        if candidate.id in self._names.raw:
            fields["bytes"] = self._names.raw[candidate.id]
        return cast(Candidate, fields | vars(candidate))

    def _token(self, token: trace.TokenTrace, text: str) -> Token:
        explanation = token.explanation
        assert explanation is not None
        traced = {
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
        if token.id in self._end_tokens:
            traced["is_end"] = True
        return cast(Token, traced)
