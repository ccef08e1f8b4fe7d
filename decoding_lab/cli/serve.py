"""`decoding-lab serve`."""

import contextlib
import importlib
import os
import signal
import time
from typing import Annotated

from cyclopts import Parameter, validators

from decoding.protocol import LabError
from decoding_lab.cli.flags import ModelFlags, RequestFlags, given, load
from decoding_lab.cli.terminal import say
from decoding_lab.server.access import Access, parse_logins
from models.loading.zero_gpu import is_zero_gpu

Port = Annotated[
    int, Parameter(env_var="GRADIO_SERVER_PORT", validator=validators.Number(gte=1, lte=65535))
]


def serve(
    *,
    host: Annotated[str, Parameter(env_var="GRADIO_SERVER_NAME")] = "127.0.0.1",
    port: Port = 7860,
    share: Annotated[bool, Parameter(env_var="GRADIO_SHARE")] = False,
    auth: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    api_key: str | None = None,
    allow_model: list[str] | None = None,
    settings: RequestFlags = None,
    model: ModelFlags = None,
) -> None:
    """Serve the page and the OpenAI-compatible API. Request flags become their defaults.

    Every flag may also be set in the environment, as in DECODING_LAB_BASE_MODEL.

    Args:
        host: The address to listen on.
        port: The port to listen on.
        share: Also get a public link, through Gradio's tunnel.
        auth: A login, as name:password. Give it once for each person.
        api_key: The Bearer token that the routes under /v1 ask for.
        allow_model: A model, adapter or tokenizer that visitors may load when others can reach the
            server. Give it once for each.
    """
    defaults, logins = given(settings), parse_logins(auth or [])
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise LabError("--api_key must be ASCII text with no spaces, and not empty.")
    from decoding_lab.server.launch import Address, launch  # `--help` need not wait for it

    address = Address(host, port, share)
    address.check_free()
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    if is_zero_gpu():
        importlib.import_module("spaces")  # it has to come before torch

    lab = load(model, [{**defaults, "prompt": "?"}])
    from decoding_lab.server.host import Host  # imports torch, which `--help` should not wait for
    from decoding_lab.server.page.loading import locations

    served = Host(lab, defaults)
    del lab  # or it could never be freed
    listed = [*locations(served.first_flags), *allow_model] if allow_model else []
    if listed and is_zero_gpu():
        say("Warning: on ZeroGPU the model cannot change, so allow_model has no effect.")
        listed = []
    page = launch(
        served, address, Access(address.is_public, [*dict.fromkeys(listed)], logins, api_key)
    )
    say(f"Serving on {page.local_url}" + (f" and {page.share_url}" if page.share_url else ""))
    if api_key and not logins and address.is_public:
        say("Warning: api_key guards only /v1, and anyone can use the page. Add --auth.")
    if share and not page.share_url:
        say("Warning: the public link could not be made. Check the network.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        while page.server.thread.is_alive():
            time.sleep(0.5)  # an interrupted `join` would mark the thread as ended, for `close` too
    served.close()
    page.close(verbose=False)
