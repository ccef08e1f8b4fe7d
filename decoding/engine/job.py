"""A mode at work, and what it waits for."""

from collections.abc import Callable, Sequence

import numpy as np

from decoding.protocol import Context, Extension, Logits, Runner, Variant
from decoding.sampling.scoring import Steps


class Wanted:
    """An extension that may take several passes to serve."""

    def __init__(self, extension: Extension) -> None:
        self.context = extension.context
        self.remaining = len(extension.tokens)
        self.is_new = not self.context.tokens  # and has not yet looked for a prefix to copy
        self.extension = extension
        self._parts: list[Logits] = []

    def piece(self, size: int) -> Extension:
        start = len(self.extension.tokens) - self.remaining
        tokens = self.extension.tokens[start : start + size]
        keep = self.extension.keep - (self.remaining - len(tokens))
        return Extension(self.context, tokens, min(max(keep, 0), len(tokens)))

    def receive(self, piece: Extension, logits: Logits) -> None:
        self.remaining -= len(piece.tokens)
        self._parts.append(logits)

    def logits(self) -> Logits:
        return self._parts[0] if len(self._parts) == 1 else np.concatenate(self._parts)


class Job:
    """`cache_tokens` is the most that the mode's target contexts will hold."""

    def __init__(
        self, mode: Callable[["Job"], Steps[None]], prompt: Sequence[int], cache_tokens: int
    ) -> None:
        self.prompt = prompt
        self.cache_tokens = cache_tokens
        self.done = False
        self.cancelled = False
        self.error: Exception | None = None
        self.had_company = False
        self.copied_tokens = 0  # into its first context
        self.wanted: list[Wanted] = []
        self.contexts: list[Context] = []
        self.spares: list[Context] = []  # those of them that only hold a copy of a prompt
        self._steps = mode(self)

    def open(self, runner: Runner, capacity: int, variant: Variant, spare: bool = False) -> Context:
        self.contexts.append(runner.open(capacity, variant))
        if spare:
            self.spares.append(self.contexts[-1])
        return self.contexts[-1]

    def resume(self) -> None:
        """Hand the mode the logits it asked for, and take its next request."""
        try:
            logits = [wanted.logits() for wanted in self.wanted]
            extensions = self._steps.send(logits) if logits else next(self._steps)
            self.wanted = [Wanted(extension) for extension in extensions]
        except StopIteration:
            self.finish()
        except Exception as error:
            self.finish(error)
        except BaseException:  # Ctrl-C, on whichever thread was advancing
            self.cancelled = True
            raise

    def finish(self, error: Exception | None = None) -> None:
        self.error = error
        self._steps.close()
        self.wanted = []
        self.done = True
