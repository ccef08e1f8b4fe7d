"""Starts the server, and stops it."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from decoding.protocol import LabError
from decoding_lab.access import UPLOAD_BYTES, Access, is_loopback

if TYPE_CHECKING:
    import gradio as gr

    from decoding_lab.host import Host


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


def launch(
    host: "Host", address: Address, access: Access, logins: Sequence[tuple[str, str]] = ()
) -> "gr.Blocks":
    """Returns once the server answers."""
    from decoding_lab.page.blocks import build_page, page_options, page_routes

    page = build_page(host, access)
    is_bare_ipv6 = ":" in address.host and not address.host.startswith("[")
    try:
        page.launch(
            server_name=f"[{address.host}]" if is_bare_ipv6 else address.host,
            server_port=address.port,
            share=address.share,
            auth=list(logins) or None,
            app_kwargs={"routes": page_routes()},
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
