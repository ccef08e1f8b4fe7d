"""From a request's settings to the modes that the engine runs. A new mode is chosen here."""

from decoding.engine.task import Speculation
from decoding.guidance import Guidance
from decoding.protocol import LabError
from decoding.sampling.scoring import ScoringMode
from decoding_lab.backends.built_in.named_model import NamedModel
from decoding_lab.backends.encoding import Encoded
from decoding_lab.settings.request import Request


def scoring_modes(
    request: Request, encoded: Encoded, model: NamedModel, length: int
) -> list[ScoringMode]:
    """In the order that they apply. `length` is the most that a context will come to."""
    modes: list[ScoringMode] = []
    if encoded.negative_prompt is not None:
        modes.append(Guidance(encoded.negative_prompt, request.guidance_scale))
    return modes


def speculation(
    request: Request, model: NamedModel, longest: int, max_tokens: int, warnings: list[str]
) -> Speculation | None:
    """`longest` is the length of the longest prompt."""
    if not request.speculative_sampling:
        return None
    assert request.draft_schedule
    window, draft = model.checkpoint.spec.window, model.draft
    if window and request.draft_k >= window.recent:
        raise LabError(
            f"A window with recent_size {window.recent} is too small for a draft of "
            f"{request.draft_k} and the token before it. Lower draft_k, or raise recent_size."
        )
    rules = request.draft_k, request.draft_schedule, request.verification
    if not draft or request.drafter == "lookup":
        return Speculation(None, *rules)
    if (room := draft.context_length - longest) < max_tokens - 1:
        warnings.append(f"Drafting ends at the draft's context of {draft.context_length:,}.")
    choice = draft.choose(longest, longest + max_tokens, request.draft_lora_scale)
    return Speculation(choice, *rules, longest_answer=room)
