"""Speculative decoding: draft a few tokens cheaply, and let the target check them in one pass."""

from collections.abc import Iterator

from decoding.sampling.answer import Answer
from decoding.sampling.scoring import Prediction, Scorer, Steps
from decoding.speculation.draft_length import DraftLength
from decoding.speculation.drafters import Drafter, Proposal
from decoding.speculation.verification import Verify, coupled
from decoding.standard import sample_token


def decode(
    target: Scorer, answer: Answer, drafter: Drafter, length: DraftLength, verify: Verify
) -> Steps[None]:
    if answer.room > 1:
        yield from drafter.prepare(answer.tokens)
    if answer.room:
        yield from sample_token(target, answer)
    while answer.room:
        draft = yield from _write_draft(answer, drafter, length, verify)
        guessed = [*answer.tokens, *(proposal.token for proposal in draft)]
        predictions = yield from target.predict(guessed, len(draft) + 1)
        accepted = _settle(answer, draft, predictions, verify)
        length.end_round(draft, accepted)


def _write_draft(
    answer: Answer, drafter: Drafter, length: DraftLength, verify: Verify
) -> Steps[list[Proposal]]:
    draft: list[Proposal] = []
    while len(draft) < answer.room - 1 and length.wants_more(draft):
        proposal = yield from drafter.propose([*answer.tokens, *(p.token for p in draft)])
        if proposal is None:
            break
        # Under rejection, withdrawing a sampled token because of what it is would bias the result.
        may_withdraw = verify is coupled or proposal.is_copied
        if not length.is_worth_checking([*draft, proposal]) and may_withdraw:
            break
        draft.append(proposal)
    return draft


def _settle(
    answer: Answer, draft: list[Proposal], predictions: Iterator[Prediction], verify: Verify
) -> int:
    """Add the drafted tokens that stand, then one of the target's. Returns how many stood."""
    answer.begin_round(len(draft))
    for accepted, proposal in enumerate(draft):
        prediction = next(predictions)
        if proposal.scores is not None:
            prediction = prediction.beside("draft", proposal.scores)
        distribution = answer.next_distribution(prediction)
        token = verify(proposal, distribution.final, answer.sampler)
        if token != proposal.token:
            answer.add(token, "correction", distribution, [p.token for p in draft[accepted:]])
            return accepted
        answer.add(token, "draft", distribution)
        if not answer.room:
            return accepted + 1
    distribution = answer.next_distribution(next(predictions))
    token = answer.sampler.sample(distribution.final)
    answer.add(token, "bonus" if draft else "target", distribution)
    return len(draft)
