import io

import pytest

from decoding_lab import Lab
from decoding_lab.chat import fit_history
from decoding_lab.cli import run
from tests.conftest import GUIDED


def test_the_terminal_chat_keeps_and_changes_its_history(base, monkeypatch, capsys):
    asked, stream = [], Lab.stream

    def watched(self, **request):
        asked.append([message["content"] for message in request["messages"]][::2])
        return stream(self, **request)

    lines = [
        "/undo",
        "a",
        "",
        "b",
        "/retry",
        "/edit c",
        "/undo",
        "//d",
        "/clear",
        "e",
        "/quit",
        "f",
    ]
    monkeypatch.setattr(Lab, "stream", watched)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert run(["chat", "--base_model", base, "--max_new_tokens", "4"]) == 1
    assert asked == [["a"], ["a", "b"], ["a", "b"], ["a", "c"], ["a", "/d"], ["e"]]
    assert "/undo needs an earlier question" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings", [{}, GUIDED | {"negative_prompt": "x" * 200}], ids=["plain", "guided"]
)
def test_as_much_history_stays_as_leaves_room_for_the_answer(lab, settings):
    settings = {**settings, "max_new_tokens": 100, "ignore_eos": True}
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"{n:30}"} for n in range(31)]
    turn = fit_history(lab, messages, settings)
    assert turn.request["messages"] == messages[turn.forgotten :]
    assert len(lab.generate(**turn.request)["token_ids"]) == 100
    assert len(lab.generate(messages=messages[turn.forgotten - 2 :], **settings)["token_ids"]) < 100
