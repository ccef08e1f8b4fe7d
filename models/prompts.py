"""From a prompt or a conversation to tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from decoding.protocol import LabError

Messages = Sequence[Mapping[str, str]]


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """With the tokenizer's own start token, if it adds one."""
    tokens: list[int] = tokenizer.encode(text, verbose=False)
    return tokens


def encode_chat(tokenizer: Any, system: str | None, turns: Messages) -> list[int]:
    """`system` of None leaves the template its own system prompt."""
    if not tokenizer.chat_template:
        return _encode_inst(tokenizer, system, turns)
    messages = (
        [{"role": "system", "content": system}, *turns] if system is not None else list(turns)
    )
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise LabError(f"This model's chat template refuses the conversation: {error}") from error
    if system and system.strip() not in text:
        raise LabError(
            "This model's chat template drops system prompts, so a system or negative prompt would "
            "do nothing. Leave it out, or turn with_prompt off and write the whole prompt."
        )
    tokens: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return tokens


def _encode_inst(tokenizer: Any, system: str | None, turns: Messages) -> list[int]:
    """Llama 2's form, in which each exchange is a sequence of its own."""
    if [turn["role"] for turn in turns] != ["user", "assistant"] * (len(turns) // 2) + ["user"]:
        raise LabError("Without a chat template, messages must alternate, from user to user.")
    texts = [turn["content"].strip() for turn in turns]
    if system:
        texts[0] = f"<<SYS>>\n{system}\n<</SYS>>\n\n{texts[0]}"
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens = []
    for question, answer in zip(texts[::2], texts[1::2], strict=False):
        tokens += encode_text(tokenizer, f"[INST] {question} [/INST] {answer} ") + end
    return tokens + encode_text(tokenizer, f"[INST] {texts[-1]} [/INST]")
