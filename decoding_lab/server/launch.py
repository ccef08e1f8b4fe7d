"""Starts the server, and stops it."""

import os
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from decoding.protocol import LabError
from decoding_lab.results.comparison import LARGEST_FILE_BYTES
from decoding_lab.server.access import PAGE_BODY_BYTES, UPLOAD_BYTES, Access, is_loopback

if TYPE_CHECKING:
    import gradio as gr

    from decoding_lab.server.host import Host


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    share: bool

    @property
    def is_public(self) -> bool:
        return self.share or not is_loopback(self.host) or "SPACE_ID" in os.environ

    def check_free(self) -> None:
        """Before the model loads, which may take minutes."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            socket.create_server((self.host.strip("[]"), self.port), family=family).close()
        except OSError as error:
            raise LabError(
                f"Cannot listen on {self.host}, port {self.port}: {os.strerror(error.errno or 0)}. "
                "Choose another --port or --host."
            ) from None


def _limit_bodies(app: ASGIApp) -> ASGIApp:
    """The API holds to its own limit, in its own words, and Gradio holds to that of uploads."""

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").rstrip("/")
        if path.startswith("/v1/") or path.endswith("/upload"):
            return await app(scope, receive, send)
        # A saved comparison comes as JSON inside JSON, with its quotes escaped twice.
        most = 3 * LARGEST_FILE_BYTES if path.endswith("/component_server") else PAGE_BODY_BYTES
        await RequestBodyLimitMiddleware(app, most)(scope, receive, send)

    return limited


def launch(host: "Host", address: Address, access: Access) -> "gr.Blocks":
    """Returns once the server answers."""
    from decoding_lab.server.api.routes import api_routes
    from decoding_lab.server.page.blocks import build_page, page_options, page_routes

    page, routes = build_page(host, access), [*api_routes(host, access), *page_routes()]
    is_bare_ipv6 = ":" in address.host and not address.host.startswith("[")
    try:
        page.launch(
            server_name=f"[{address.host}]" if is_bare_ipv6 else address.host,
            server_port=address.port,
            share=address.share,
            auth=list(access.logins) or None,
            app_kwargs={"routes": routes, "middleware": [Middleware(_limit_bodies)]},
            ssr_mode=False,  # its proxy would forward only Gradio's own routes
            max_file_size=UPLOAD_BYTES,
            enable_monitoring=False,
            mcp_server=False,
            prevent_thread_lock=True,
            quiet=True,
            **page_options(),
        )
    except OSError:
        address.check_free()
        raise
    return page
