from playwright.sync_api import expect

from decoding_lab.server.page import answers
from tests.conftest import MODES
from tests.page.conftest import HOSTILE
from tests.tiny import spell


def say(visitor, text):
    visitor.page.get_by_label("Message", exact=True).fill(text)
    visitor.run("Send")


def test_a_conversation_can_be_retried_edited_undone_and_cleared(visit, server, monkeypatch):
    asked, stream = [], answers.open_stream
    monkeypatch.setattr(answers, "open_stream", lambda b, r, s: asked.append(r) or stream(b, r, s))
    visitor = visit(chat={"system_prompt": "Be brief.", **MODES["both"]})
    page, turns = visitor.page, visitor.page.locator(".turn")
    visitor.tab("Chat")

    def contents():
        return [message["content"] for message in asked[-1]["messages"]]

    say(visitor, "One")
    say(visitor, "Two")
    expect(turns).to_have_count(4)
    expect(turns.last).to_contain_text("Guided + speculative")
    expect(turns.last).to_contain_text("tokens/s")
    assert (contents()[::2], asked[-1]["system_prompt"]) == (["One", "Two"], "Be brief.")
    visitor.run("Retry")
    assert (len(asked), contents()[::2]) == (3, ["One", "Two"])

    turns.nth(1).get_by_text("Edit", exact=True).click()
    page.get_by_label("Edited message").fill("*Said*")
    visitor.button("Save").click()
    expect(turns.nth(1).locator("em")).to_have_text("Said")
    turns.nth(2).get_by_text("Edit", exact=True).click()
    page.get_by_label("Edited message").fill("Three")
    visitor.run("Save and answer")
    assert contents() == ["One", "*Said*", "Three"]

    visitor.button("Undo").click()
    expect(turns).to_have_count(2)
    expect(page.get_by_label("Message", exact=True)).to_have_value("Three")
    visitor.button("Clear").click()
    expect(turns).to_have_count(0)


def test_markdown_renders_and_html_stays_text(visit):
    answer = f"**b** ![](http://127.0.0.1:9/x) [l](javascript:x)\n\n{HOSTILE}\n```\n<i>\n```"
    visitor = visit(chat=spell(answer))
    visitor.tab("Chat")
    say(visitor, HOSTILE)
    expect(visitor.page.locator(".turn.user .body")).to_have_text(HOSTILE)
    body = visitor.page.locator(".turn.assistant .body")
    expect(body.locator("strong")).to_have_text("b")
    expect(body.locator("pre code")).to_have_text("<i>")
    expect(body).to_contain_text(HOSTILE.removesuffix("amp;"))
    expect(visitor.page.locator(".log :is(img, think, [href^=javascript])")).to_have_count(0)


def test_old_turns_go_when_the_context_fills(visit):
    visitor = visit()
    visitor.tab("Chat")
    for letter in "ab":
        say(visitor, letter * 180)
    expect(visitor.page.locator(".log .divider")).to_have_count(0)
    say(visitor, "c" * 180)
    expect(visitor.page.locator(".log")).to_contain_text("no longer sees the first 2 messages")
    say(visitor, "d" * 600)
    expect(visitor.alert).to_contain_text("holds 512")
    expect(visitor.page.get_by_label("Message", exact=True)).to_have_value("d" * 600)
    expect(visitor.page.locator(".turn")).to_have_count(6)


def test_thinking_is_folded_away(visit):
    visitor = visit(chat=spell("<think>Let me *see*.</think>Yes."))
    visitor.tab("Chat")
    say(visitor, "Why?")
    body = visitor.page.locator(".turn.assistant .body")
    expect(body.get_by_text("Yes.")).to_be_visible()
    expect(body.locator("em")).to_be_hidden()
    body.get_by_text("Thinking").click()
    say(visitor, "And?")
    expect(body.first.locator("em")).to_be_visible()
