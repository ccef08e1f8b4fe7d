"""Runs a tiny random model of every causal architecture that transformers lists.

`python -m tests.architectures [names]`. Each must match transformers, or be refused by name.
"""

import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from decoding_lab import Lab, LabError
from models.quiet import silence_libraries
from tests.oracles import reference_logits
from tests.passes import run_together
from tests.shrinking import shrunken_model
from tests.tiny import make_tokenizer

PROMPTS = ("One two, one two, one two, one", "Three")
GREEDY = {
    "with_prompt": False, "temperature": 0, "repetition_penalty": 1, "ignore_eos": True,
    "max_new_tokens": 12, "top_logprobs": 5,
}  # fmt: skip
# Lookup drafts only where the text repeats itself.
REPEATING = dict.fromkeys(make_tokenizer().encode("One two,", add_special_tokens=False), 30)
REFUSAL = re.compile(r"is a \S+ model.* not a causal language model")
TOLERANCE = 2e-3


def assert_matches(record, reference, tokenizer):
    """Each token's log-probabilities are those of a fresh pass over the text before it."""
    assert record["finish_reason"] == "length", record.get("error")
    tokens = tokenizer.encode(record["prompt"])
    for token in record["tokens"]:
        logits = torch.from_numpy(reference_logits(reference, tokens)[-1])
        expected = logits.log_softmax(-1)[[other["id"] for other in token["top"]]]
        ours = [other["logprob"] for other in token["top"]]
        np.testing.assert_allclose(ours, expected, atol=TOLERANCE)
        tokens.append(token["id"])


def outcome(architecture, folder):
    """How the architecture fares, and a remark. Raises for a fault of ours."""
    try:
        shrunken_model(architecture).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        reference_logits(reference, [5, 6, 7])
    except Exception as error:
        reference, unbuilt = None, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    try:
        lab = Lab(base_model=folder, dtype="float32", only_cpu=True)
    except LabError as error:
        if REFUSAL.search(str(error)):
            return "refused", str(error)
        if reference is not None:
            raise
    if reference is None:
        return "not built", unbuilt
    tokenizer = AutoTokenizer.from_pretrained(folder)
    requests = [{"prompt": prompt, **GREEDY} for prompt in PROMPTS]
    for record in [*run_together(lab, requests), lab.generate(PROMPTS[0] + " two", **GREEDY)]:
        assert_matches(record, reference, tokenizer)
    speculation = {"speculative_sampling": True, "draft_k": 3, "logit_bias": REPEATING}
    try:
        record = lab.generate(PROMPTS[0], **GREEDY, **speculation)
    except LabError as error:
        assert "model's state cannot roll back" in str(error)
        return "match, without speculation", ""
    assert_matches(record, reference, tokenizer)
    assert record["stats"]["drafted"]
    return "match", ""


def main(names):
    silence_libraries()
    warnings.simplefilter("ignore")
    counts = Counter()
    for architecture in names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, remark = outcome(architecture, folder)
            except Exception as error:
                verdict, remark = "FAULT", " ".join(f"{type(error).__name__}: {error}".split())
                if names:
                    traceback.print_exc()
        counts[verdict] += 1
        print(f"{architecture}: {verdict}. {remark[:300]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return int(bool(counts["FAULT"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
