"""Where the server listens, and what its visitors may do."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from decoding.protocol import LabError

UPLOAD_BYTES = 200_000_000
PAGE_BODY_BYTES = 16_000_000


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    is_public: bool  # whether others can reach the server
    listed: Sequence[str] = ()  # the models that they may load; with none, they may load nothing
    logins: Sequence[tuple[str, str]] = field(default=(), repr=False)
    api_key: str | None = field(default=None, repr=False)
    visitors: int = 16  # whose runs share the engine; the rest queue
    queue_size: int = 64

    def loadable(self, request: Any) -> list[str] | None:
        """The models that a request may load, or None for any.

        A proxy, or another site's name pointed at this machine, also makes a visitor a stranger.
        """
        headers = request.headers
        is_local = is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
        is_proxied = "x-forwarded-for" in headers or "forwarded" in headers
        return list(self.listed) if self.is_public or is_proxied or not is_local else None


def parse_logins(pairs: Sequence[str]) -> list[tuple[str, str]]:
    logins = [(name, password) for name, _, password in (pair.partition(":") for pair in pairs)]
    if not all(map(all, logins)):
        raise LabError("--auth takes a name and a password, as in --auth ada:secret.")
    return logins
