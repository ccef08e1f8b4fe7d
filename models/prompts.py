"""From a prompt or a conversation to tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from decoding.protocol import UNLIMITED, LabError

CHARACTERS_TO_SUSPECT = 4  # for each token that is enough
PIECE_CHARACTERS = 16_384

Messages = Sequence[Mapping[str, str]]


def encode_text(
    tokenizer: Any, text: str, enough: int = UNLIMITED, add_special_tokens: bool = True
) -> list[int]:
    """With the tokenizer's own start token, if it adds one.

    Of a text with far more than `enough` tokens, this gives only some more than that. Tokenizing
    all of it would take seconds.
    """
    if len(text) > CHARACTERS_TO_SUSPECT * enough:
        tokens: list[int] = []
        for start in range(0, len(text), PIECE_CHARACTERS):
            piece = text[start : start + PIECE_CHARACTERS]
            tokens += tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            if len(tokens) > enough and len(piece) < len(text):
                return tokens
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def encode_chat(tokenizer: Any, system: str | None, turns: Messages, enough: int) -> list[int]:
    """`system` of None leaves the template its own system prompt."""
    if not tokenizer.chat_template:
        return _encode_inst(tokenizer, system, turns, enough)
    messages = (
        [{"role": "system", "content": system}, *turns] if system is not None else list(turns)
    )
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise LabError(f"This model's chat template refuses the conversation: {error}") from error
    if any(m["content"].strip() not in text for m in messages if m["role"] == "system"):
        raise LabError(
            "This model's chat template drops system prompts, so a system or negative prompt would "
            "do nothing. Leave it out, or turn with_prompt off and write the whole prompt."
        )
    return encode_text(tokenizer, text, enough, add_special_tokens=False)


def _encode_inst(tokenizer: Any, system: str | None, turns: Messages, enough: int) -> list[int]:
    """Llama 2's form, in which each exchange is a sequence of its own."""
    if [turn["role"] for turn in turns] != ["user", "assistant"] * (len(turns) // 2) + ["user"]:
        raise LabError("Without a chat template, messages must alternate, from user to user.")
    texts = [turn["content"].strip() for turn in turns]
    if system:
        texts[0] = f"<<SYS>>\n{system}\n<</SYS>>\n\n{texts[0]}"
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens = []
    for question, answer in zip(texts[::2], texts[1::2], strict=False):
        tokens += encode_text(tokenizer, f"[INST] {question} [/INST] {answer} ", enough) + end
        if len(tokens) > enough:
            return tokens
    return tokens + encode_text(tokenizer, f"[INST] {texts[-1]} [/INST]", enough)
