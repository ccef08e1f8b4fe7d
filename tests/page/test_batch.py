import csv

import pytest
from playwright.sync_api import expect

from decoding_lab import LabError
from decoding_lab.server.page.batch import run_batch
from tests.page.conftest import HOSTILE
from tests.passes import slow_down
from tests.serving import served, wait_until


def run_file(visitor, path):
    """Returns the Batch tab."""
    tab = visitor.page.locator("#batch")
    visitor.tab("Batch")
    tab.locator("input[type=file]").set_input_files(path)
    expect(tab).to_contain_text(path.name)
    visitor.run("Run file")
    return tab


def test_a_file_is_uploaded_stopped_resumed_and_downloaded(
    visit, server, lab, tmp_path, monkeypatch
):
    rows = [("Query", "max_new_tokens"), (HOSTILE, 2), ("", 2), ("Long", 120)]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            (*row, "ignore_eos" if row is rows[0] else 1) for row in rows
        )
    visitor = visit()
    page, tab = visitor.page, run_file(visitor, tmp_path / "in.csv")
    expect(visitor.alert).to_contain_text("in.csv has no obvious prompt field")
    tab.get_by_text("Column, rows and passages").click()
    tab.get_by_label("column").fill("query")

    slow_down(served(server), monkeypatch, 0.05)
    visitor.button("Run file").click()
    expect(tab.locator("tbody tr")).to_have_count(2)
    visitor.button("Stop").click()
    expect(tab).to_contain_text(HOSTILE)
    expect(tab).to_contain_text("line 3: The prompt is empty")
    wait_until(lambda: not server.host._borrowers.total())
    monkeypatch.undo()
    visitor.run("Run file")
    expect(tab.get_by_role("status")).to_contain_text("after 2 from before; 1 failed")

    with page.expect_download() as download:
        tab.get_by_role("link", name="Download").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        answered = list(csv.DictReader(file))
    assert [(row["prompt"], row["new_tokens"]) for row in answered] == [
        (HOSTILE, "2"),
        ("", "0"),
        ("Long", "120"),
    ]


def test_only_uploads_are_read(server, tmp_path):
    (tmp_path / "private.txt").write_text("secret")
    with pytest.raises(LabError, match="not uploaded"):
        next(run_batch(server.host, str(tmp_path / "private.txt"), "v", ".csv", {}, {}))


def test_a_file_in_another_encoding(visit, tmp_path):
    (tmp_path / "in.csv").write_bytes("May\nprompt,max_new_tokens\ncafé,1".encode("cp1252"))
    visitor = visit()
    tab = run_file(visitor, tmp_path / "in.csv")
    expect(visitor.alert).to_contain_text("CSV UTF-8")
    tab.get_by_text("Encoding, column").click()
    tab.get_by_label("encoding").fill("cp1252")
    visitor.run("Run file")
    expect(tab.locator("tbody tr")).to_contain_text("café")
    expect(tab).to_contain_text("not run: 'May'")
