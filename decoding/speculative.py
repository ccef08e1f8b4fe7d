"""Speculative decoding: draft a few tokens cheaply, and let the target check them in one pass."""

from decoding.sampling.answer import Answer
from decoding.sampling.scoring import Prediction, Scorer, Steps
from decoding.sampling.trace import Evidence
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
        kept = _settle(answer, draft, predictions, verify)
        length.end_round(draft, kept)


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
    answer: Answer, draft: list[Proposal], predictions: list[Prediction], verify: Verify
) -> int:
    """Add the drafted tokens that stand, then one of the target's. Returns how many stood."""
    sampler = answer.sampler
    answer.begin_round(len(draft))
    for kept, (proposal, prediction) in enumerate(zip(draft, predictions, strict=False)):
        distribution = sampler.distribution(prediction.scores, answer.tokens)
        evidence = Evidence(prediction, distribution, proposal.token, proposal.scores)
        token = verify(proposal, distribution, sampler, len(answer.tokens))
        if token != proposal.token:
            answer.add(token, "correction", evidence, [p.token for p in draft[kept:]])
            return kept
        answer.add(token, "draft", evidence)
        if not answer.room:
            return kept + 1
    distribution = sampler.distribution(predictions[-1].scores, answer.tokens)
    token = sampler.sample(distribution, len(answer.tokens))
    answer.add(token, "bonus" if draft else "target", Evidence(predictions[-1], distribution))
    return len(draft)
