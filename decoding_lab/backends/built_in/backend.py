"""The built-in engine as a back end."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from decoding.engine.decoder import Decoder
from decoding.engine.scheduler import Limits
from decoding.protocol import REWIND_TOKENS, LabError
from decoding_lab.backends.built_in.generation import Generation
from decoding_lab.backends.built_in.planning import make_plan
from decoding_lab.backends.encoding import encode_request
from decoding_lab.backends.protocol import Run, Unavailable
from decoding_lab.settings.request import Request
from models.loading.weights import LoadedModel

if TYPE_CHECKING:
    from decoding_lab.backends.built_in.setup import Setup

CACHE_SHARE_OF_FREE_MEMORY = 0.7
KEPT_SHARE_OF_CACHE, LEAST_KEPT_TOKENS = 0.25, 8192


def _limits(setup: "Setup", token_bytes: int) -> Limits:
    """Finished requests may fill a budget that was asked for, but not all that is merely free."""
    asked, jobs = setup.flags.cache_size, setup.flags.max_batch_size
    affordable = setup.hardware.free_bytes() * CACHE_SHARE_OF_FREE_MEMORY / max(token_bytes, 1)
    size = asked or min(int(affordable), 2 * jobs * (setup.reach(setup.target) + REWIND_TOKENS))
    return Limits(size, asked or max(int(size * KEPT_SHARE_OF_CACHE), LEAST_KEPT_TOKENS), jobs)


class BuiltIn:
    def __init__(
        self, setup: "Setup", target: LoadedModel, draft: LoadedModel | None = None
    ) -> None:
        if draft and not draft.runner.can_rewind:
            raise LabError(
                f"{setup.flags.draft} cannot be a draft: its recurrent state cannot roll back. "
                "Choose a draft that uses attention alone."
            )
        self.setup, self.target, self.draft = setup, target, draft
        self.warnings = [*setup.warnings, *target.warnings, *(draft.warnings if draft else ())]
        self.kv_token_bytes = sum(model.kv_token_bytes for model in (target, draft) if model)
        limits = _limits(setup, self.kv_token_bytes)
        self.decoder = Decoder(target.runner, draft.runner if draft else None, limits)
        self.engine = self.decoder.engine
        self.description: dict[str, Any] = setup.flags.describe(
            dtype=target.dtype,
            draft_dtype=draft and draft.dtype,
            cache_size=limits.cache_size,
            device=setup.hardware.device,
        )

    def plan(self, request: Request, starts_warm: bool = False) -> Callable[[], Run]:
        plan = make_plan(request, self.setup, self)
        plan = replace(plan, task=replace(plan.task, starts_warm=starts_warm))
        return lambda: Generation(plan, self.setup.target, self.decoder, self.description)

    def measure(self, request: Request) -> tuple[int, int]:
        request = request.with_defaults(self.setup.defaults(request))
        limit = self.setup.context_limit(self.setup.target)
        encoded = encode_request(request, self.setup.target, limit)
        prompt, guidance = encoded.prompt, encoded.guidance
        lengths = [len(prompt), len(guidance.negative_prompt)] if guidance else [len(prompt)]
        budget = self.engine.cache_size // len(lengths)
        return max(lengths), limit if self.setup.most_cached <= budget else min(limit, budget)

    def advance(self) -> None:
        self.engine.advance()

    def close(self, reason: str) -> None:
        self.engine.close(Unavailable(reason))
