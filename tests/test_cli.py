import io
import json
import subprocess
import sys

import pytest

from decoding_lab.cli import run
from decoding_lab.cli.compare import parse_lane
from decoding_lab.cli.terminal import inert
from models.loading import Loader

SHORT = {"max_new_tokens": 12, "seed": 5, "temperature": 1}


@pytest.fixture
def command(base, draft, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        flags = ["--base_model", base, "--draft-base-model", draft, "--dtype", "float32"]
        status = run([*arguments, *flags, *(f"--{name}={value}" for name, value in SHORT.items())])
        return status, *capsys.readouterr()

    return call


def test_generate_prints_the_text_or_the_record(command, lab):
    expected = lab.generate("Why?", **SHORT)
    assert command("generate", "Why?")[:2] == (0, expected["text"] + "\n")
    record = json.loads(command("generate", "Why?", "--json")[1])
    assert {**record, "stats": 0, "model": 0} == {**expected, "stats": 0, "model": 0}


def test_lists_and_mappings_are_flags_too(command):
    flags = ["--logit_bias", '{"70": 2}', "--stop", "[1]", "--stop", "---", "--no-with_prompt"]
    _, output, _ = command("generate", "Why?", "--json", "--prefix_token_ids", "[9, 8]", *flags)
    settings = json.loads(output)["settings"]
    names = ("logit_bias", "stop", "with_prompt", "prefix_token_ids")
    assert [settings[name] for name in names] == [{"70": 2}, ["[1]", "---"], False, [9, 8]]


def test_interactive_survives_a_mistake_and_ends_at_an_empty_line(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"One\n{'x' * 600}\nTwo\n\nThree\n"))
    _, output, errors = command("generate", "--interactive", "--json")
    assert [json.loads(line)["prompt"] for line in output.split("\n")[:-1]] == ["One", "Two"]
    assert "takes 606 tokens" in errors


def test_compare(command, lab):
    lanes = [
        "--lane",
        "",
        "--lane",
        "speculative_sampling=true,draft_k=4",
        "--lane",
        '{"top_k": 1}',
    ]
    status, output, _ = command("compare", "Why?", *lanes, "--json")
    expected = lab.compare("Why?", [{}, {}, {"top_k": 1}], **SHORT)
    result = json.loads(output)
    assert (status, result["format"]) == (0, 1)
    assert [lane["text"] for lane in result["lanes"]] == [lane["text"] for lane in expected]
    assert result["lanes"][1]["stats"]["drafted"] > 0
    assert "tokens/s" in command("compare", "Why?", *lanes)[1]


def test_a_lanes_values_may_hold_commas():
    lane = parse_lane('negative_prompt=Be rude, and short, guidance-scale=2,stop=["a", "b"]')
    assert lane == {
        "negative_prompt": "Be rude, and short",
        "guidance_scale": "2",
        "stop": ["a", "b"],
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", ""], "prompt is empty"),
        (["generate"], "exactly one of"),
        (["generate", "x" * 600], "takes 606 tokens"),
        (["generate", "Hi", "--top_p", "nan"], "top_p cannot be"),
        (["generate", "Hi", "--topk", "3"], "--top-k"),
        (["generate", "Hi", "--load_in_4bit", "--load-in-8bit"], "cannot both be on"),
        (["generate", "--data_file", "absent.jsonl"], "Cannot read absent.jsonl"),
        (["compare", "Hi", "--lane", "", "--lane", "topk=1"], "Lane 2: There is no setting"),
        (["compare", "Hi", "--lane", "top_k"], "Cannot read the lane"),
        (["bench", "--modes", "quick"], "has no 'quick'"),
    ],
)
def test_a_mistake_exits_2_with_one_line_before_weights_load(
    command, monkeypatch, arguments, message
):
    monkeypatch.delattr(Loader, "load")
    status, output, errors = command(*arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors


def test_a_file_is_answered_in_order_with_settings_by_row(command, lab, tmp_path):
    rows = [
        {"prompt": "Why?", "note": [1], "max_new_tokens": 40},
        {"prompt": "Why?", "question_id": "q7", "temprature": 0, "top_k": None},
        {"prompt": "How?", "top_p": 7},
        {"messages": [{"role": "user", "content": "Who?"}], "seed": 9, "guidance_scale": 2},
    ]
    text = "\ufeff" + "\r\n\r\n".join([*map(json.dumps, rows), "{broken"])
    (tmp_path / "in.jsonl").write_bytes(text.encode())
    arguments = ["generate", "--data_file", "in.jsonl", "--predictions_file", "out.jsonl"]
    status, _, errors = command(*arguments)
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert (status, [record["id"] for record in records]) == (1, [0, "q7", 2, 3, 4])
    assert [record["finish_reason"] == "error" for record in records] == [0, 0, 1, 0, 1]
    assert records[0]["input"] == {"note": [1]}
    assert records[0]["settings"]["seed"] != records[1]["settings"]["seed"]
    assert records[0]["text"] == lab.generate("Why?", **records[0]["settings"])["text"]
    assert (
        records[3]["text"] == lab.generate("Who?", **SHORT | {"seed": 9}, guidance_scale=2)["text"]
    )
    assert "line 3: 'temprature' is not a setting" in errors
    assert "line 5: top_p cannot be 7" in errors
    assert "line 9: The row is not valid JSON" in errors

    before = (tmp_path / "out.jsonl").read_bytes()
    assert command(*arguments)[0] == 2
    assert (tmp_path / "out.jsonl").read_bytes() == before
    assert command(*arguments, "--overwrite")[0] == 1
    assert command(*arguments[:3])[0] == 1
    pairs = json.loads((tmp_path / "predictions.json").read_bytes())
    assert [pair["Output"] for pair in pairs] == [record["text"] for record in records]
    assert json.loads((tmp_path / "generation_config.json").read_text())["seed"] == 5


def test_bench_pairs_every_contender_on_the_same_prompts(command, tmp_path):
    flags = ["--transformers", "plain,guided,assisted", "--draft_lengths", "2", "--ignore_eos"]
    status, output, _ = command("bench", *flags, "--top_k", "1", "--repetition_penalty", "1")
    results = json.loads((tmp_path / "bench.json").read_text())
    rows, trials = results["summary"]["contenders"], results["trials"]
    assert (status, rows["speculative"]["same_text"], rows["draft_k=2"]["runs"]) == (0, 4, 2)
    tokens = {(trial["name"], trial["turn"]): trial["token_ids"] for trial in trials}
    for (name, turn), theirs in tokens.items():
        if name.startswith("transformers"):
            assert theirs == tokens["guided" if "guided" in name else "plain", turn]
    assert "plain / transformers plain" in output
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_text_cannot_steer_the_terminal():
    assert inert("a\x1b[2J\tb\r\n") == "a\\x1b[2J\tb\n"


def test_help_imports_no_heavy_library():
    check = (
        "import sys; from decoding_lab.cli import run; run(['generate', '--help']);"
        "assert not {'torch', 'transformers', 'gradio'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert (result.returncode, "--guidance-scale" in result.stdout) == (0, True), result.stderr
