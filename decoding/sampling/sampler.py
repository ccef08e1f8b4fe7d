"""From a prediction to a token. The target and the draft share this one path."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decoding.protocol import LabError, Logits
from decoding.sampling import noise
from decoding.sampling.filters import FILTERS, Candidates, Probabilities, top_k
from decoding.sampling.penalties import PENALTIES
from decoding.sampling.scoring import Prediction, ScoringMode
from decoding.sampling.stages import Stage
from decoding.sampling.tokens import GrowingText, Tokens


@dataclass(frozen=True)
class Distribution:
    """One position, as each stage left it."""

    prediction: Prediction  # which by now has the penalties and the processors among its stages
    filtered: Sequence[tuple[str, Candidates]]  # after the temperature and each filter

    @property
    def final(self) -> Candidates:
        return self.filtered[-1][1]


def _with_distinct_names(processors: Sequence[Stage[Logits]]) -> list[Stage[Logits]]:
    """The trace knows a stage by its name, and users choose those of their processors."""
    taken = {"model", "temperature", "top_k", "greedy", *PENALTIES.names, *FILTERS.names}
    taken |= {mode.stage for mode in ScoringMode.__subclasses__()}
    stages = []
    for stage in processors:
        names = chain([stage.name], (f"{stage.name} ({number})" for number in count(2)))
        stages.append(Stage(next(name for name in names if name not in taken), stage.apply))
        taken.add(stages[-1].name)
    return stages


class Sampler:
    """The stages of one answer, in order, and its noise."""

    def __init__(
        self,
        settings: Mapping[str, Any],
        prompt: Sequence[int],
        processors: Sequence[Stage[Logits]] = (),
    ) -> None:
        """A stage whose setting is not among `settings` is off."""
        self.seed: int = settings.get("seed", 0)
        self.temperature: float = settings.get("temperature", 1.0)
        self._top_k: int = settings.get("top_k", 0)
        self._text = GrowingText(prompt)
        self._penalties = PENALTIES.active(settings)
        self._processors = _with_distinct_names(processors)
        self._filters = FILTERS.active(settings) if self.temperature else []
        rules: list[Any] = [s.apply for s in self._penalties] + [s.apply for s in self._filters]
        self._observers = [rule.observe for rule in rules if hasattr(rule, "observe")]

    @property
    def has_state(self) -> bool:
        """Whether a stage must see every position, even one whose token is given."""
        return bool(self._observers or self._processors)

    def observe(self, token: int, distribution: Distribution) -> None:
        """A token is settled. Drafts never get here, so the state is as it is without them."""
        for observe in self._observers:
            observe(token, distribution.final)

    def distribution(
        self, prediction: Prediction, answer: Sequence[int], is_guess: bool = False
    ) -> Distribution:
        """For the token after `answer`. A guess skips the processors, which may keep state."""
        if not np.isfinite(prediction.scores.max()):
            raise LabError(
                "The model gave logits that are not finite numbers. "
                "Load it with dtype float32 or bfloat16, or lower lora_scale."
            )
        text = self._text.with_answer(answer)
        for stage in (*self._penalties, *(() if is_guess else self._processors)):
            prediction = prediction.then(stage.name, stage.apply(prediction.scores.copy(), text))
        return Distribution(prediction, self.filter(prediction.scores, len(answer)))

    def filter(self, scores: Logits, index: int) -> list[tuple[str, Candidates]]:
        """What the temperature and each filter leave. This changes no state."""
        if self.temperature == 0:
            return [("greedy", Candidates(np.array([scores.argmax()]), np.ones(1), scores, index))]
        # The temperature keeps the order, so it need only be applied to what top-k keeps.
        tokens = top_k(scores, self._top_k or len(scores))
        kept = scores[tokens].astype(float)
        with np.errstate(over="ignore"):
            weights = np.exp((kept - kept.max()) / self.temperature)
        candidates = Candidates(tokens, weights / weights.sum(), scores, index)
        filtered = [("top_k" if self._top_k else "temperature", candidates)]
        for stage in self._filters:
            candidates = candidates.only(stage.apply(candidates))
            filtered.append((stage.name, candidates))
        return filtered

    def race(
        self,
        tokens: Tokens,
        weights: Probabilities,
        index: int,
        purpose: noise.Purpose = noise.Purpose.SAMPLE,
    ) -> NDArray[np.float64]:
        """Gumbel-max: the highest of these is a sample in proportion to `weights`."""
        with np.errstate(divide="ignore"):
            return np.log(weights) + noise.gumbel(self.seed, index, tokens, purpose)

    def sample(self, candidates: Candidates) -> int:
        tokens = candidates.tokens
        if len(tokens) == 1:
            return int(tokens[0])
        return int(tokens[self.race(tokens, candidates.probabilities, candidates.index).argmax()])
