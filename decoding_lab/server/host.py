"""A server's model: lent to requests, and replaced while the server runs."""

import ctypes
import gc
import platform
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from decoding.protocol import LabError
from decoding_lab.backends.built_in.setup import Setup
from decoding_lab.backends.protocol import Unavailable
from decoding_lab.lab import Lab, backend_of, built_in, load_lab
from decoding_lab.settings.model_flags import ModelSettings
from models.loading.hardware import Hardware

GRACE_SECONDS = 20  # for running answers to end, before their model goes
HEADROOM = 1.3  # times a model's weights, to load it beside the old one


def _return_memory(hardware: Hardware) -> None:
    gc.collect()
    hardware.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Host:
    def __init__(self, lab: Lab, defaults: Mapping[str, Any]) -> None:
        """`defaults` are the operator's request settings, which any request may override."""
        self.defaults = defaults
        self.first_flags = backend_of(lab).setup.flags
        self._lab: Lab | None = lab
        self._borrowers: Counter[int] = Counter()
        self._change = threading.Condition()
        self._loading = threading.Lock()

    @contextmanager
    def borrow(self) -> Iterator[Lab]:
        with self._change:
            if (lab := self._lab) is None:
                raise Unavailable("Another model is loading. Try again in a moment.")
            self._borrowers[id(lab)] += 1
        try:
            yield lab
        finally:
            with self._change:
                self._borrowers[id(lab)] -= 1
                self._change.notify_all()

    def check(self, flags: ModelSettings) -> Setup:
        """Whether `flags` could load, in the room that the current model would leave."""
        lab = self._lab
        return Setup(flags, reclaimable_bytes=built_in(lab).setup.weight_bytes if lab else 0)

    def replace(self, setup: Setup, report: Callable[[str], None]) -> dict[str, Any]:
        """Serve `setup` from now on, and describe it. After a failure the old model serves."""
        if not self._loading.acquire(blocking=False):
            raise Unavailable("Another model is loading. Wait until that is done.")
        old = built_in(self._lab).setup if self._lab else None
        try:
            if setup.peak_bytes * HEADROOM > setup.hardware.free_bytes():
                self._swap(None, report)
            report("Loading the weights")
            try:
                lab = load_lab(setup)
            except LabError as error:
                failure = str(error)  # the error itself would keep half a model alive
            else:
                self._swap(lab, report)
                return lab.model
            _return_memory(setup.hardware)
            if old and self._lab is None:
                report("That failed. Loading the old model again")
                self._swap(load_lab(old), report)
            raise LabError(failure)
        finally:
            self._loading.release()

    def _swap(self, new: Lab | None, report: Callable[[str], None]) -> None:
        with self._change:
            old, self._lab = self._lab, new
            if old is None:
                return
            report("Waiting for the old model's last answers")
            key = id(old)
            if not self._change.wait_for(lambda: not self._borrowers[key], GRACE_SECONDS):
                backend_of(old).close("Another model was loaded.")
                self._change.wait_for(lambda: not self._borrowers[key], GRACE_SECONDS)
        hardware = built_in(old).setup.hardware
        del old
        _return_memory(hardware)

    def close(self) -> None:
        """End all running answers."""
        if lab := self._lab:
            backend_of(lab).close("The server is shutting down.")
