"""Work that is done once: a new context starts from the longest prefix that another has cached."""

from collections.abc import Iterable, Sequence

from decoding.engine.job import Job, Wanted
from decoding.engine.prefix_cache import KeptContexts
from decoding.protocol import Context
from decoding.sampling.tokens import common_length

WORTH_WAITING = 8  # tokens of a prefix that another job is about to compute
WORTH_TAKING, MOST_LOST = 256, 8  # tokens whose copy would be slow, and that taking them may lose


def _are_alike(one: Context, other: Context) -> bool:
    """Whether the same tokens give both the same cache."""
    return one.runner is other.runner and one.variant == other.variant


def _best_source(
    context: Context, tokens: list[int], sources: Iterable[Context]
) -> tuple[int, Context | None]:
    """How many of `tokens` can be copied into `context`, and from where."""
    offers = (
        (length, source)
        for source in sources
        if _are_alike(source, context)
        and (length := common_length(tokens, source.tokens))
        and source.can_copy(length)
    )
    return max(offers, key=lambda offer: offer[0], default=(0, None))


def _soon_cached(context: Context, tokens: list[int], others: Iterable[Wanted]) -> int:
    """The most of `tokens` that a context which is still reading will have."""
    lengths = (
        common_length(tokens, [*other.context.tokens, *other.piece(other.remaining).tokens])
        for other in others
        if not other.is_new and other.remaining >= WORTH_WAITING
        if _are_alike(other.context, context)
    )
    return max(lengths, default=0)


def copy_prefixes(live: Sequence[Job], kept: KeptContexts) -> None:
    """Each new context takes what is cached, or waits for another that will soon have more."""
    new = [(job, wanted) for job in live for wanted in job.wanted if wanted.is_new]
    for job, wanted in new:
        if job.done:
            continue
        context, asked = wanted.context, wanted.extension
        tokens = list(asked.tokens[: len(asked.tokens) - max(asked.keep, 1)])
        sources = [*(source for other in live for source in other.contexts), *kept]
        length, source = _best_source(context, tokens, sources)
        others = (reading for other in live for reading in other.wanted)
        if _soon_cached(context, tokens, others) >= length + WORTH_WAITING:
            continue
        wanted.is_new = False
        if source is None:
            continue
        is_continued = length >= max(len(source.tokens) - MOST_LOST, WORTH_TAKING)
        try:
            (context.take if is_continued and kept.may_go(source) else context.copy)(source, length)
        except Exception as error:
            job.finish(error)
            continue
        wanted.remaining -= length
        if context is job.contexts[0]:
            job.copied_tokens = length
