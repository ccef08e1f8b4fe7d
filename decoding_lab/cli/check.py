"""`decoding-lab check`."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from decoding.protocol import LabError
from decoding_lab.backends import prepare
from decoding_lab.cli.flags import ModelFlags, Switch, load_to_measure
from decoding_lab.cli.terminal import inert, print_json, say
from decoding_lab.settings.model_flags import LOCATIONS, ModelSettings
from decoding_lab.settings.validation import parse

if TYPE_CHECKING:
    from decoding_lab.check.verdicts import Verdict

CHECK_FORMAT = 1


@contextmanager
def _flags_for(random: str | None, flags: ModelSettings | None) -> Iterator[ModelSettings | None]:
    """With `random`, of a model and a tiny draft that last as long as the check."""
    if not random:
        yield flags
        return
    from decoding_lab.check.random_model import save_configuration, save_weights

    typed = flags.model_dump(exclude_unset=True) if flags else {}
    if named := [name for name in (*LOCATIONS, "gguf_file") if name in typed]:
        raise LabError(f"--random makes its own models. Leave {named[0]} out.")
    with tempfile.TemporaryDirectory(prefix="decoding-lab-") as temporary:
        base, draft = Path(temporary, random), Path(temporary, "draft")
        save_configuration(random, base)
        save_configuration("llama-tiny", draft)
        flags = parse(ModelSettings, {**typed, "base_model": base, "draft_base_model": draft})
        prepare(flags)  # which refuses a model that will not fit
        say(f"Writing random weights to {temporary}.")
        save_weights(base)
        save_weights(draft)
        yield flags


def _print_table(verdicts: Sequence["Verdict"]) -> None:
    def figure(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    print(f"{'Mode':<26} {'Result':<6} {'Tokens/s':>8} {'Gap':>8} {'Allowed':>8}")
    for verdict in verdicts:
        speed = figure(verdict.tokens_per_second, ".1f")
        gap, allowed = (figure(value, ".4f") for value in (verdict.gap, verdict.allowed_gap))
        line = f"{verdict.name:<26} {verdict.result:<6} {speed:>8} {gap:>8} {allowed:>8}"
        print(inert(f"{line}  {verdict.remark}".rstrip()))


def check(
    *,
    random: Literal["llama-tiny", "llama-1b", "llama-7b"] | None = None,
    json: Switch = False,
    model: ModelFlags = None,
) -> int:
    """Run every mode on your model and hardware, and compare it with transformers.

    The gap is the mean difference in log-probability. Speculation, a batch and a cached prompt must
    also give the tokens of plain decoding. Exits with 1 if a mode fails.

    Args:
        random: Check random weights of this size, which need no download.
        json: Print the results as JSON.
    """
    # These import torch, which `--help` should not wait for.
    from decoding_lab.check.oracle import Oracle
    from decoding_lab.check.trials import run_trials
    from decoding_lab.check.verdicts import judge

    with _flags_for(random, model) as flags:
        backend = load_to_measure(flags, "check")
        description, outcomes = backend.describe().description, list(run_trials(backend))
        backend.close("The check is over.")  # transformers' copy of the model needs the room
        say("Comparing with transformers.")
        verdicts = judge(outcomes, Oracle(backend))
    failed = [verdict.name for verdict in verdicts if verdict.result == "fail"]
    if json:
        checks = list(map(asdict, verdicts))
        print_json(
            {"format": CHECK_FORMAT, "passed": not failed, "checks": checks, "model": description}
        )
    else:
        _print_table(verdicts)
    say(f"Failed: {', '.join(failed)}." if failed else "No mode failed.")
    return int(bool(failed))
