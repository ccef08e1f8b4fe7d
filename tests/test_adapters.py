import numpy as np
import pytest
from peft import PeftModel
from peft.helpers import rescale_adapter_scale
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from decoding.protocol import Extension, Variant
from decoding_lab import Lab, LabError
from tests.conftest import SPECULATIVE
from tests.oracles import load_reference, our_logits, reference_logits, runner_of
from tests.tiny import VOCAB_SIZE, make_model, make_tokenizer, save_adapter, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = list(range(5, 25))


def load(base, adapter, **flags):
    return Lab(base_model=base, lora_model=adapter, dtype="float32", only_cpu=True, **flags)


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        ("llama", "all-linear"),
        ("llama", ["v_proj", "lm_head"]),
        ("llama", ["embed_tokens", "q_proj", "lm_head"]),
        ("gpt2", "all-linear"),
        ("opt", "all-linear"),
        ("bloom", "all-linear"),
    ],
)
def test_scales_that_share_a_pass_match_peft(tmp_path, architecture, targets, either_backend):
    base = save_model(tmp_path / "base", architecture)
    adapter = save_adapter(tmp_path / "lora", make_model(architecture), target_modules=targets)
    reference = PeftModel.from_pretrained(load_reference(base), adapter)
    runner, scales = runner_of(load(base, adapter)), (1.0, 0.0, 0.5)
    results = runner.run(
        [Extension(runner.open(20, Variant(scale)), TOKENS, 3) for scale in scales]
    )
    for scale, logits in zip(scales, results, strict=True):
        with rescale_adapter_scale(reference, scale):
            np.testing.assert_allclose(logits, reference_logits(reference, TOKENS)[-3:], atol=5e-4)
    assert np.abs(results[0] - results[1]).max() > 0.1


@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"use_dora": True}], ids=str)
def test_an_adapter_that_does_more_than_add_takes_only_scale_1(tmp_path, base, options):
    adapter = save_adapter(tmp_path, make_model(), target_modules=["q_proj"], **options)
    lab = load(base, adapter)
    expected = reference_logits(PeftModel.from_pretrained(load_reference(base), adapter), TOKENS)
    np.testing.assert_allclose(our_logits(lab, TOKENS), expected, atol=5e-4)
    with pytest.raises(LabError, match="lora_scale must be 1"):
        lab.generate("Hi", lora_scale=0.5)


@pytest.mark.parametrize("rows", [VOCAB_SIZE + 1, 320], ids=["exact", "padded"])
@pytest.mark.parametrize("is_beside_adapter", [True, False])
def test_an_adapter_adds_tokens(tmp_path, base, draft, rows, is_beside_adapter):
    tokenizer, model = make_tokenizer(), make_model()
    tokenizer.add_tokens(["<pirate>"])
    model.resize_token_embeddings(rows, mean_resizing=False)
    adapter = save_adapter(tmp_path / "lora", model)
    tokenizer.save_pretrained(adapter if is_beside_adapter else tmp_path / "words")
    flags = {} if is_beside_adapter else {"tokenizer_path": tmp_path / "words"}
    lab = load(base, adapter, draft_base_model=draft, **flags)
    tokens = [*TOKENS, VOCAB_SIZE]
    np.testing.assert_allclose(our_logits(lab, tokens), reference_logits(model, tokens), atol=5e-4)
    forced = {"logit_bias": {VOCAB_SIZE: 100}, "max_new_tokens": 4, **SPECULATIVE}
    assert lab.generate("<pirate>", **forced)["text"] == "<pirate>" * 4


def test_embeddings_never_shrink_to_a_smaller_tokenizer(tmp_path):
    assert runner_of(load(save_model(tmp_path, vocab_size=300), None)).vocab_size == 300


def test_adapters_that_do_not_fit_are_refused(tmp_path, base):
    foreign = save_adapter(tmp_path / "foreign", make_model())
    weights = load_file(f"{foreign}/adapter_model.safetensors")
    renamed = {key.replace(".layers.", ".blocks."): value.clone() for key, value in weights.items()}
    save_file(renamed, f"{foreign}/adapter_model.safetensors")
    wider = save_adapter(tmp_path / "wider", make_model(hidden_size=128))
    deeper = save_adapter(tmp_path / "deeper", make_model(num_hidden_layers=3))
    other = save_adapter(tmp_path / "other", make_model("gpt2"))
    for adapter in (foreign, wider, deeper, other):
        with pytest.raises(LabError, match="does not fit this model"):
            load(base, adapter)


@pytest.mark.parametrize("bits", [4, 8])
def test_an_adapter_on_a_quantized_base_matches_peft(tmp_path, base, bits):
    adapter = save_adapter(tmp_path, make_model())
    quantization = BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="float32"
    )
    quantized = load_reference(base, quantization_config=quantization, device_map="cpu")
    expected = reference_logits(PeftModel.from_pretrained(quantized, adapter), TOKENS)
    ours = our_logits(load(base, adapter, **{f"load_in_{bits}bit": True}), TOKENS)
    error = np.abs(ours - expected).mean()
    assert error < np.abs(our_logits(load(base, adapter), TOKENS) - expected).mean() / 5


def test_the_draft_has_its_own_adapter_and_quantization(tmp_path, base):
    adapter = save_adapter(tmp_path, make_model())
    settings = {"temperature": 0, "max_new_tokens": 30, "ignore_eos": True}
    lab = load(base, adapter, draft_base_model=base, draft_lora_model=adapter)
    plain = lab.generate("Hi", **settings)["token_ids"]
    stats = lab.generate("Hi", **settings, **SPECULATIVE)["stats"]
    assert stats["accepted"] == stats["drafted"] > 0
    stats = lab.generate("Hi", draft_lora_scale=0, **settings, **SPECULATIVE)["stats"]
    assert stats["accepted"] < stats["drafted"]
    lab = load(base, adapter, draft_base_model=base, draft_model_load_in_4bit=True)
    assert lab.generate("Hi", **settings, **SPECULATIVE)["token_ids"] == plain
