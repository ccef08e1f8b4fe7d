"""The tokens of an answer as they are settled, and the rules that end it."""

from collections.abc import Callable, Sequence
from typing import Literal

from decoding.sampling.sampler import Distribution, Sampler
from decoding.sampling.scoring import Prediction
from decoding.sampling.trace import Origin, TokenTrace, explain

Clock = Callable[[], float]


class Answer:
    """What a mode writes to: the settled tokens, their trace, and the counts of its work."""

    def __init__(
        self,
        sampler: Sampler,
        max_tokens: int,
        is_last: Callable[[int], bool],
        alternatives: int,
        clock: Clock,
    ) -> None:
        """`is_last` sees every token once, in order, and says whether the answer ends with it."""
        self.sampler = sampler
        self.alternatives = alternatives
        self.tokens: list[int] = []
        self.trace: list[TokenTrace] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.rounds = 0
        self.drafted = 0
        self.accepted = 0
        self._max_tokens = max_tokens
        self._is_last = is_last
        self._clock = clock
        self.started = clock()
        self._draft_length = 0

    @property
    def room(self) -> int:
        """How many more tokens may follow."""
        return 0 if self.finish_reason else self._max_tokens - len(self.tokens)

    def restart_timing(self) -> None:
        self.started = self._clock()

    def next_distribution(self, prediction: Prediction) -> Distribution:
        """For the next token. Ask once for each token, since a processor may count the calls."""
        return self.sampler.distribution(prediction, self.tokens)

    def begin_round(self, draft_length: int = 0) -> None:
        self.rounds += 1
        self.drafted += draft_length
        self._draft_length = draft_length

    def add(
        self,
        token: int,
        origin: Origin,
        distribution: Distribution | None,
        rejected: Sequence[int] = (),
    ) -> None:
        """`rejected` are the drafted tokens that this one replaces."""
        explanation = None
        if distribution:
            if self.alternatives:
                drafted = token if origin == "draft" else next(iter(rejected), None)
                explanation = explain(token, distribution, self.sampler, self.alternatives, drafted)
            self.sampler.observe(token, distribution)
        self.tokens.append(token)
        self.accepted += origin == "draft"
        if self._is_last(token):
            self.finish_reason = "stop"
        elif self.room == 0:
            self.finish_reason = "length"
        place = (self._clock(), self.rounds, self._draft_length, tuple(rejected))
        self.trace.append(TokenTrace(token, origin, *place, explanation))
