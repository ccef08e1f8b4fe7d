import weakref

from playwright.sync_api import expect

from tests.oracles import runner_of
from tests.page.conftest import LANES, SHARED
from tests.serving import serve, served


def load(visitor):
    visitor.button("Load").click()
    expect(visitor.button("Load")).to_be_enabled()


def test_another_model_loads_while_a_pinned_lane_stays(visit, base, draft):
    with serve({"base_model": base}) as server:
        old = weakref.ref(runner_of(served(server)))
        visitor = visit(lanes=LANES[:2], url=server.url)
        page = visitor.page
        visitor.run()
        visitor.button("Pin lane 1").click()
        before = visitor.texts()[0]

        visitor.tab("Models")
        page.locator("#base-model").get_by_label("base_model", exact=True).fill(f"{base}/missing")
        load(visitor)
        expect(visitor.alert).to_contain_text("missing")
        assert old() is runner_of(served(server))

        page.locator("#base-model").get_by_label("base_model", exact=True).fill(draft)
        page.get_by_label("draft_base_model").fill(base)
        load(visitor)
        expect(page.locator("#models .facts")).to_contain_text("The draft fits")
        expect(page.locator("#loaded-model")).to_contain_text(f"{draft} (float32) with")
        assert old() is None

        visitor.tab("Compare")
        visitor.run()
        expect(visitor.lanes.nth(2)).to_contain_text(f"model {base} (float32)")
        assert visitor.texts()[2] == before != visitor.texts()[0]
        page.context.close()


def test_strangers_log_in_and_pick_from_a_list(visit, base, draft):
    options = {"is_public": True, "allow_model": draft, "auth": "ada:secret"}
    with serve({"base_model": base}, **options) as server:
        visitor = visit(url=server.url, login={"username": "ada", "password": "secret"})
        visitor.tab("Models")
        choice = visitor.page.locator("#base-model").get_by_label("base_model", exact=True)
        expect(choice.locator("option")).to_have_text([base, draft])
        expect(visitor.page.locator("#base-model .wide input")).to_have_count(0)
        choice.evaluate("list => list.append(new Option('/etc'))")
        choice.select_option("/etc")
        load(visitor)
        expect(visitor.alert).to_contain_text("not among the models")
        choice.select_option(draft)
        load(visitor)
        assert served(server).describe().description["base_model"] == draft

        visitor.page.context.clear_cookies()
        for route in ("queue/join", "component_server"):
            assert (
                visitor.page.request.post(f"{server.url}gradio_api/{route}", data={}).status == 401
            )
        visitor.page.context.close()


def test_the_page_runs_on_another_servers_model(visit, server, lab):
    with serve({"vllm_url": server.url}) as front:
        visitor = visit({"negative_prompt": ""}, [{}, {"temperature": 1}], url=front.url)
        visitor.run()
        expected = lab.generate("Why?", **SHARED | {"negative_prompt": "", "temperature": 1})
        assert visitor.lanes.nth(1).locator(".answer").text_content() == expected["text"]
        visitor.lanes.first.get_by_role("checkbox", name="Guidance").check()
        visitor.run()
        expect(visitor.alert).to_contain_text("guidance_scale cannot be used with vllm_url")
        visitor.page.context.close()
