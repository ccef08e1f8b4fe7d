"""A model's Markdown as HTML that is safe to show."""

import html
from typing import Any

from markdown_it import MarkdownIt

from decoding_lab.results.reasoning import Parts

LONGEST_MARKDOWN = 200_000  # characters; the parser takes seconds for a million


def _open_link(renderer: Any, tokens: Any, index: int, options: Any, environment: Any) -> Any:
    tokens[index].attrs.update(target="_blank", rel="noopener noreferrer")
    return renderer.renderToken(tokens, index, options, environment)


# HTML stays text. Images stay links, as showing one would call another host. A line such as
# `[1]: source` stays too, where Markdown would take it for a definition and hide it.
_parser = MarkdownIt("js-default", {"html": False, "breaks": True}).disable(["image", "reference"])
_parser.add_render_rule("link_open", _open_link)


def render(text: str) -> str:
    if len(text) > LONGEST_MARKDOWN:
        return f"<pre>{html.escape(text)}</pre>"
    return str(_parser.render(text))


def render_answer(answer: Parts) -> str:
    """A model's thinking is folded away."""
    if not answer.reasoning:
        return render(answer.content)
    title = "Thinking…" if answer.is_thinking else "Thinking"
    thinking = f"<summary>{title}</summary>{render(answer.reasoning)}"
    return f'<details class="thinking">{thinking}</details>{render(answer.content)}'
