"""`decoding-lab eval`."""

from pathlib import Path

import cyclopts
from rich.console import Console
from rich.progress import track

from decoding.protocol import LabError
from decoding_lab.bulk.source import Source, survey
from decoding_lab.cli.flags import Count, ModelFlags, Switch, load_built_in
from decoding_lab.cli.terminal import print_json
from decoding_lab.model_settings import ModelSettings
from decoding_lab.settings import Settings
from decoding_lab.validation import parse

EVAL_FORMAT = 1
evaluate = cyclopts.App(name="eval", help="Measure quality under a setting.")


def _without_draft(flags: ModelSettings | None) -> ModelSettings:
    """Scoring samples nothing, so the default draft need not load."""
    typed = flags.model_dump(exclude_unset=True) if flags else {}
    if typed.get("draft_base_model"):
        raise LabError("eval has no use for draft_base_model. Leave it out.")
    return parse(ModelSettings, {**typed, "draft_base_model": None})


@evaluate.command
def lambada(
    *,
    data_file: Path,
    guidance_scale: list[float] | None = None,
    column: str | None = None,
    max_rows: Count | None = None,
    json: Switch = False,
    model: ModelFlags = None,
) -> None:
    """Last-word accuracy under guidance, with no negative prompt, start token or penalty.

    Args:
        data_file: Passages, in any format that generate reads.
        guidance_scale: 1 by default. Give it several times to score each; they share the work.
        column: The passages' field.
        max_rows: Score only the first rows.
        json: Print the result as JSON.
    """
    from decoding_lab.evals.lambada import passages, score

    scales = [parse(Settings, {"guidance_scale": s}).guidance_scale for s in guidance_scale or [1]]
    source = Source(data_file=data_file, column=column, max_rows=max_rows)
    survey(source)
    texts = passages(source.rows(), source.name, column)
    lab, console = load_built_in(_without_draft(model)), Console(stderr=True)
    options = {"transient": True, "refresh_per_second": 1, "disable": not console.is_terminal}
    verdicts = track(score(lab, texts, scales), "Scoring", len(texts), console=console, **options)  # type: ignore[arg-type]
    results = [
        {"guidance_scale": scale, "accuracy": sum(right) / len(texts), "correct": sum(right)}
        for scale, right in zip(scales, zip(*verdicts, strict=True), strict=True)
    ]
    if json:
        whole = {"rows": len(texts), "scales": results, "model": lab.model}
        return print_json({"format": EVAL_FORMAT, **results[0], **whole})
    for result in results:
        print(
            f"guidance_scale {result['guidance_scale']:g}: {result['accuracy']:.2%} "
            f"({result['correct']:,} of {len(texts):,})"
        )
