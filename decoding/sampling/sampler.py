"""From scores to a token. Target and draft share this one path."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from decoding.protocol import LabError, Logits
from decoding.sampling import filters, noise, penalties
from decoding.sampling.filters import Places, Probabilities
from decoding.sampling.tokens import GrowingText


@dataclass(frozen=True)
class Sampling:
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_sequence_breakers: Sequence[int] = ()
    top_n_sigma: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat_tau: float = 0.0
    mirostat_eta: float = 0.1


@dataclass(frozen=True)
class Distribution:
    """The tokens that may be sampled at one position, and how they came to be those."""

    tokens: Places
    probabilities: Probabilities
    scores: Logits  # of the whole vocabulary, after the penalties
    survivors: Sequence[tuple[str, Places]]  # after each filter

    def probability(self, token: int) -> float:
        return float(self.probabilities[self.tokens == token].sum())

    def removed_by(self, token: int) -> str | None:
        return next((name for name, tokens in self.survivors if token not in tokens), None)


class Sampler:
    def __init__(self, settings: Sampling, prompt: Sequence[int]) -> None:
        self.settings = settings
        self._text = GrowingText(prompt)
        self._allowed_bits = 2 * settings.mirostat_tau  # Mirostat's mu
        self._biased_tokens = np.array(list(settings.logit_bias), dtype=np.int64)
        self._biases = np.array(list(settings.logit_bias.values()), dtype=np.float32)

    def _penalise(self, scores: Logits, answer: Sequence[int]) -> Logits:
        settings = self.settings
        scores = scores.copy()
        scores[self._biased_tokens] += self._biases
        text = self._text.with_answer(answer)
        if settings.repetition_penalty != 1:
            penalties.repetition(scores, text, settings.repetition_penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            answered = text[len(text) - len(answer) :]
            penalties.presence_and_frequency(
                scores, answered, settings.presence_penalty, settings.frequency_penalty
            )
        if settings.dry_multiplier:
            penalties.dry(
                scores,
                text,
                settings.dry_multiplier,
                settings.dry_base,
                settings.dry_allowed_length,
                settings.dry_sequence_breakers,
            )
        return scores

    def _filters(self, index: int) -> Iterator[tuple[str, Callable[..., Places], float]]:
        """Those that work on probabilities, in order: (name, rule, its parameter)."""
        settings = self.settings
        for name, off, rule in filters.FILTERS:
            if (value := getattr(settings, name)) != off:
                yield name, rule, value
        if settings.xtc_probability:
            (coin,) = noise.uniform(settings.seed, index, np.array([0]), noise.Purpose.XTC)
            if coin < settings.xtc_probability:
                yield "xtc", filters.xtc, settings.xtc_threshold
        if settings.mirostat_tau:
            yield "mirostat", filters.mirostat, self._allowed_bits

    @property
    def has_state(self) -> bool:
        return bool(self.settings.mirostat_tau and self.settings.temperature)

    def observe(self, token: int, distribution: Distribution) -> None:
        """A token is settled. Drafts never get here, so the state is as it is without them."""
        if self.has_state:
            # A forced token may have been cut. It then counts as just too surprising.
            chance = distribution.probability(token)
            surprise = -np.log2(chance) if chance else max(self._allowed_bits, 0)
            self._allowed_bits -= self.settings.mirostat_eta * (
                surprise - self.settings.mirostat_tau
            )

    def distribution(self, scores: Logits, answer: Sequence[int]) -> Distribution:
        """What the settings make of `scores`, for the token that follows `answer`."""
        settings = self.settings
        scores = self._penalise(scores, answer)
        best = scores.argmax()
        if not np.isfinite(scores[best]):
            raise LabError(
                "The model gave logits that are not finite numbers. "
                "Load it with dtype float32 or bfloat16, or lower lora_scale."
            )
        if settings.temperature == 0:
            tokens = np.array([best])
            return Distribution(tokens, np.ones(1), scores, [("greedy", tokens)])
        tokens = filters.top_k(scores, settings.top_k or len(scores))
        survivors = [("top_k", tokens)]
        if settings.top_n_sigma:
            tokens = np.intersect1d(tokens, filters.top_n_sigma(scores, settings.top_n_sigma), True)
            survivors.append(("top_n_sigma", tokens))
        with np.errstate(over="ignore"):
            weights = np.exp((scores[tokens].astype(float) - scores[best]) / settings.temperature)
        probabilities = weights / weights.sum()
        for name, rule, value in self._filters(len(answer)):
            kept = rule(probabilities, value)
            tokens, probabilities = tokens[kept], probabilities[kept] / probabilities[kept].sum()
            survivors.append((name, tokens))
        return Distribution(tokens, probabilities, scores, survivors)

    def race(
        self,
        tokens: Places,
        weights: Probabilities,
        index: int,
        purpose: noise.Purpose = noise.Purpose.SAMPLE,
    ) -> NDArray[np.float64]:
        """Gumbel-max: the highest of these is a sample in proportion to `weights`."""
        with np.errstate(divide="ignore"):
            return np.log(weights) + noise.gumbel(self.settings.seed, index, tokens, purpose)

    def sample(self, distribution: Distribution, index: int) -> int:
        tokens = distribution.tokens
        if len(tokens) == 1:
            return int(tokens[0])
        return int(tokens[self.race(tokens, distribution.probabilities, index).argmax()])
