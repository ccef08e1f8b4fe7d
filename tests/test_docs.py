"""The docs describe this release."""

import re
import shlex
from pathlib import Path

import pytest

from decoding_lab.cli import app
from tests.reference import PAGE, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run python -m tests.reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for command in re.findall(r"^decoding-lab (.*)", text.replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(command.partition(" > ")[0], comments=True)
        app.parse_args(words, exit_on_error=False, print_error=False)


def test_the_python_example_runs(base, draft, capsys):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "usage.md").read_text("utf-8"), re.DOTALL
    )
    exec(
        code.replace("HuggingFaceTB/SmolLM2-360M-Instruct", base).replace(
            "HuggingFaceTB/SmolLM2-135M-Instruct", draft
        ),
        {},
    )
    assert capsys.readouterr().out.endswith("True\n")
