"""Standard decoding: one pass, one token."""

from collections.abc import Sequence

from decoding.sampling.answer import Answer
from decoding.sampling.scoring import Scorer, Steps
from decoding.sampling.trace import Evidence

PREFIX_PIECE = 64  # positions whose logits are held at once


def sample_token(target: Scorer, answer: Answer) -> Steps[None]:
    (prediction,) = yield from target.predict(answer.tokens)
    distribution = answer.sampler.distribution(prediction.scores, answer.tokens)
    token = answer.sampler.sample(distribution, len(answer.tokens))
    answer.begin_round()
    answer.add(token, "target", Evidence(prediction, distribution))


def decode(target: Scorer, answer: Answer) -> Steps[None]:
    while answer.room:
        yield from sample_token(target, answer)


def force_prefix(target: Scorer, answer: Answer, prefix: Sequence[int]) -> Steps[None]:
    """Start the answer with `prefix`. The model scores those tokens only if that matters."""
    for start in range(0, len(prefix), PREFIX_PIECE):
        piece = prefix[start : start + PREFIX_PIECE]
        predictions = []
        if answer.alternatives or answer.sampler.has_state:
            predictions = yield from target.predict([*answer.tokens, *piece[:-1]], len(piece))
        for place, token in enumerate(piece):
            evidence = None
            if predictions:
                distribution = answer.sampler.distribution(predictions[place].scores, answer.tokens)
                evidence = Evidence(predictions[place], distribution)
            answer.add(token, "prefix", evidence)
            if not answer.room:
                return
