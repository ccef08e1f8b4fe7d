"""All that `Lab` knows of a back end."""

from collections.abc import Callable
from typing import Any, Protocol

from decoding.protocol import LabError
from decoding_lab.records import Record
from decoding_lab.settings.model_flags import ModelSettings
from decoding_lab.settings.request import Request


class Unavailable(LabError):
    """Not now, but the same request may succeed later."""


class Run(Protocol):
    """An answer on its way."""

    @property
    def is_done(self) -> bool: ...

    @property
    def error(self) -> Exception | None:
        """What ended it, or will when the running pass is over."""

    @property
    def progress(self) -> int:
        """Grows with the answer: its tokens, or the pieces that a server sent."""

    def record(self, is_final: bool) -> Record: ...

    def cancel(self) -> None: ...


class Prepared(Protocol):
    """Model flags that have been checked, with no weights loaded yet."""

    flags: ModelSettings

    def defaults(self, request: Request) -> dict[str, Any]:
        """The defaults that depend on the model or on other settings."""

    def check(self, request: Request) -> None:
        """Raises for a request that is already known to fail."""

    def load(self) -> "Backend": ...


class Backend(Protocol):
    @property
    def setup(self) -> Prepared: ...

    @property
    def description(self) -> dict[str, Any]:
        """The model flags as resolved, and the device."""

    @property
    def warnings(self) -> list[str]:
        """About the model flags."""

    def plan(self, request: Request, starts_warm: bool = False) -> Callable[[], Run]:
        """Checks a request now. The result starts it."""

    def measure(self, request: Request) -> tuple[int, int] | None:
        """The prompt's tokens, and the most that prompt and answer may have, if they are known.

        The count of a prompt that is far past that may fall short."""

    def advance(self) -> None:
        """Moves all runs on, or waits a moment for them."""

    def close(self, reason: str) -> None:
        """Ends all runs, with `reason` as their error."""
