"""What a benchmark times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from decoding.protocol import LabError
from decoding_lab.backends import Backend, last, open_stream


@dataclass(frozen=True)
class Timing:
    """One answer's tokens and speed."""

    token_ids: list[int]
    first_token_seconds: float | None
    tokens_per_second: float | None
    tokens_per_pass: float | None = None
    acceptance: float | None = None

    @classmethod
    def of(cls, tokens: list[int], started: float, arrivals: Sequence[float]) -> "Timing":
        """From when each token arrived. Any that came with the first do not count as later."""
        later = sum(arrival > arrivals[0] for arrival in arrivals)
        speed = later / (arrivals[-1] - arrivals[0]) if later else None
        return cls(tokens, arrivals[0] - started, speed)


Jobs = list[tuple[list[int], int]]  # each one's prompt, and how many tokens to add


@dataclass(frozen=True)
class Throughput:
    """The tokens and time of many jobs."""

    tokens: int
    seconds: float
    prompt_seconds: float | None  # the part spent reading prompts, where it can be told


@dataclass(frozen=True)
class Contender:
    """An engine under some settings."""

    name: str
    run: Callable[[dict[str, Any]], Timing]  # takes a request
    overrides: dict[str, Any]
    is_slow: bool = False


def modes(guidance: dict[str, Any], speculation: dict[str, Any]) -> dict[str, dict[str, Any]]:
    speculation = speculation | {"speculative_sampling": True}
    return {
        "plain": {},
        "guided": guidance,
        "speculative": speculation,
        "guided_speculative": guidance | speculation,
        "lookup": speculation | {"drafter": "lookup"},
    }


def own_contender(
    backend: Backend, name: str, overrides: dict[str, Any], is_slow: bool
) -> Contender:
    def run(request: dict[str, Any]) -> Timing:
        backend.clear_prefix_cache()  # peers start cold too
        record = last(open_stream(backend, request))
        if "error" in record:
            raise LabError(f"{name} failed: {record['error']}")
        stats = record["stats"]
        return Timing(
            record["token_ids"],
            stats["first_token_seconds"],
            stats["tokens_per_second"],
            stats["new_tokens"] / max(stats["target_passes"], 1),
            stats["accepted"] / stats["drafted"] if stats["drafted"] else None,
        )

    return Contender(name, run, overrides, is_slow)
