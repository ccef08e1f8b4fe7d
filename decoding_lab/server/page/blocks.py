"""The Gradio app: a component for each tab, and the events that join it to the server."""

import json
from collections.abc import Callable, Iterator, Mapping
from hashlib import blake2b
from typing import Any

import gradio as gr
from gradio.events import api
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from decoding.protocol import LabError
from decoding_lab.results import reasoning
from decoding_lab.results.comparison import read_comparison
from decoding_lab.results.snippets import snippets
from decoding_lab.server.access import Access
from decoding_lab.server.host import Host
from decoding_lab.server.page import answers, batch, catalog, gradio_queue, loading, markdown
from decoding_lab.server.page.channel import Updates, deliver, for_browser, reply
from decoding_lab.server.page.export import STATIC, export_shell
from decoding_lab.server.page.zero_gpu import MOST_SECONDS, on_gpu, seconds_for

# Named for its content, so that a browser never mixes the modules of two releases.
_content = b"".join(path.read_bytes() for path in sorted(STATIC.iterdir()))
STATIC_ROUTE = f"lab-{blake2b(_content, digest_size=4).hexdigest()}"
MASTHEAD = (
    '<div class="lab"><header class="masthead"><h1>Decoding Lab</h1>'
    '<p id="loaded-model"></p></header></div>'
)
STYLES = "".join(
    f'<link rel="stylesheet" href="{STATIC_ROUTE}/{path.name}">'
    for path in sorted(STATIC.glob("*.css"))
)
LAYOUT = """
.gradio-container .app.app { max-width: 92rem; padding: 0.75rem clamp(0.6rem, 2vw, 1.5rem); }
.gradio-container .tabitem, .gradio-container .html-container { padding: 0; }
"""

Handler = Callable[[dict[str, Any], gr.Request], Updates]


def _open_comparison(text: str) -> dict[str, Any]:
    comparison = read_comparison(text)
    opened = {**comparison, "lanes": list(map(for_browser, comparison["lanes"]))}
    if sweep := comparison["sweep"]:
        opened["sweep"] = {**sweep, "records": list(map(for_browser, sweep["records"]))}
    return opened


def _add_tab(name: str, handle: Handler, ask: Callable[..., str]) -> None:
    def stream(event: gr.EventData, request: gr.Request) -> Iterator[dict[str, Any]]:
        yield from deliver(event.call, lambda: handle(json.loads(event.request), request))

    start = (
        f"import(new URL('{STATIC_ROUTE}/start.js', document.baseURI))"
        f".then(({{start}}) => start('{name}', {{element, props, trigger, watch, server, upload}}))"
    )
    with gr.Tab(name.title()):
        view = gr.HTML(
            html_template='<div class="lab"></div>',
            js_on_load=start,
            apply_default_css=False,
            server_functions=[ask],
            elem_id=name,
        )
        # Even a hidden progress display redraws in every frame, unless its component is absent.
        absent = gr.HTML(visible=False)
    hidden: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
    running = view.submit(
        stream, None, view, trigger_mode="multiple", show_progress_on=absent, **hidden
    )
    failure = f"() => {{ dispatchEvent(new CustomEvent('lab-failure', {{detail: '{name}'}})) }}"
    running.failure(None, js=failure, **hidden)
    view.stop(None, cancels=[running], **hidden)


def build_page(host: Host, access: Access) -> gr.Blocks:
    @on_gpu(lambda lanes, together: seconds_for(host.defaults, lanes))
    def run_lanes(lanes: list[dict[str, Any]], together: bool) -> Updates:
        yield from answers.run_lanes(host, lanes, together)

    @on_gpu(lambda messages, settings: seconds_for(host.defaults, [settings]))
    def run_chat(messages: list[Any], settings: Mapping[str, Any]) -> Updates:
        yield from answers.run_chat(host, messages, settings)

    @on_gpu(lambda asked: MOST_SECONDS)
    def run_batch(asked: dict[str, Any]) -> Updates:
        yield from batch.run_batch(host, **asked)

    @on_gpu(lambda prompt, lanes, shared: seconds_for({**host.defaults, **shared}, lanes))
    def run_compare(prompt: str, lanes: list[dict[str, Any]], shared: dict[str, Any]) -> Updates:
        yield answers.compare(host, prompt, lanes, shared, gradio_queue.is_awaited)

    def compare(
        prompt: str, lanes: list[dict[str, Any]], settings: dict[str, Any]
    ) -> dict[str, Any]:
        """Answers a prompt in lanes, whose settings override the shared ones: a record for each."""
        try:
            if not isinstance(settings, dict | None):
                raise LabError("settings must map names to values.")
            [comparison] = run_compare(prompt, lanes, settings or {})
        except LabError as error:
            raise gr.Error(str(error), print_exception=False) from None
        return dict(comparison)

    def loadable(request: gr.Request) -> list[str] | None:
        return access.loadable(request) if host.first_flags.is_built_in else []

    def run_load(asked: dict[str, Any], request: gr.Request) -> Updates:
        flags = loading.chosen_flags(host.first_flags, asked["flags"], loadable(request))
        return loading.run_load(host, flags, asked["load"])

    def ask(question: str, request: gr.Request) -> str:
        questions: dict[str, Callable[[Any], Any]] = {
            "catalog": lambda _: catalog.describe(host, loadable(request)),
            "export_shell": lambda _: export_shell(),
            "markdown": lambda text: markdown.render_answer(reasoning.split(text)),
            "open_comparison": _open_comparison,
            "snippets": lambda given: snippets(given["record"], given["address"]),
        }
        asked = json.loads(question)
        return reply(lambda: questions[asked["name"]](asked["argument"]))

    page = gr.Blocks(title="Decoding Lab", analytics_enabled=False, fill_width=True)
    with page:
        gr.HTML(MASTHEAD, head=STYLES, js_on_load=None, apply_default_css=False)
        _add_tab("compare", lambda asked, _: run_lanes(**asked), ask)
        _add_tab("chat", lambda asked, _: run_chat(**asked), ask)
        _add_tab("batch", lambda asked, _: run_batch(asked), ask)
        _add_tab("models", run_load, ask)
        api(compare, api_name="compare")
    page.queue(max_size=access.queue_size, default_concurrency_limit=access.visitors)
    gradio_queue.slow_polling(page)
    return page


def page_options() -> dict[str, Any]:
    """What `launch` needs for this page."""
    theme = gr.themes.Base(
        primary_hue="indigo", neutral_hue="slate", font=["system-ui"], font_mono=["ui-monospace"]
    ).set(body_background_fill="#f7f8fa", body_background_fill_dark="#0f131c")
    return {
        "theme": theme,
        "css": LAYOUT,
        "footer_links": ["api", "settings"],
        "run_history": False,
    }


def page_routes() -> list[Mount]:
    return [Mount(f"/{STATIC_ROUTE}", StaticFiles(directory=STATIC))]
