"""Figures for the docs that `bench` does not give: `python -m tests.measure TEXT_FILE`."""

import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
from scipy.special import log_softmax

from decoding.protocol import ContextOptions, Extension
from decoding_lab import Lab
from tests.oracles import backend_of, our_logits, runner_of

TOKENS = 480


def pass_milliseconds(runner, widths):
    context, times = runner.open(200, ContextOptions()), {width: [] for width in widths}
    runner.run([Extension(context, [100] * 100, 1)])
    for width in widths * 7:
        started = time.perf_counter()
        runner.run([Extension(context, [100] * width, width)])
        times[width].append(1000 * (time.perf_counter() - started))
        context.rewind(100)
    return {width: round(median(samples)) for width, samples in times.items()}


def share_outside_passes(lab, **settings):
    """The passes' own time varies by more than the trace costs, so it is left out."""
    runner, inside = runner_of(lab), []
    run = runner.run

    def timed(extensions):
        started, logits = time.perf_counter(), run(extensions)
        inside.append(time.perf_counter() - started)
        return logits

    runner.run, started = timed, time.perf_counter()
    lab.generate("Count.", with_prompt=False, max_new_tokens=40, ignore_eos=True, **settings)
    del runner.run
    return (time.perf_counter() - started) / sum(inside) - 1


def main(text):
    exact = None
    for flags in ({"dtype": "bfloat16"}, {"dtype": "int8"}, {"cache_8bit": True}):
        lab = Lab(draft_base_model=None, **flags)
        tokens = lab.tokenizer.encode(text[: 20 * TOKENS])[:TOKENS]
        logprobs = log_softmax(our_logits(lab, tokens, [TOKENS // 2] * 2), axis=-1)
        exact = logprobs if exact is None else exact
        divergence = (np.exp(exact) * (exact - logprobs)).sum(axis=-1).mean()
        size = backend_of(lab).describe().kv_token_bytes
        print(flags, f"mean KL {divergence:.5f}, {size} bytes of KV a token")
        if "dtype" in flags:
            print("  ms a pass:", pass_milliseconds(runner_of(lab), [1, 2, 4, 5, 6, 8, 12]))
            plain, traced = (share_outside_passes(lab, top_logprobs=count) for count in (0, 6))
            print(f"  outside the passes: {plain:.1%}; with a trace: {traced:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).read_text(encoding="utf-8"))
