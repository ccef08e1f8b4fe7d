"""A stage is one named step from a model's logits to a token. This is how one is declared."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])
Result = TypeVar("Result")


@dataclass(frozen=True)
class Stage(Generic[Result]):
    """A rule with its settings filled in, and the name under which the trace shows it."""

    name: str
    apply: Callable[..., Result]


class StageList(Generic[Result]):
    """Rules that apply in the order of their definitions.

    A rule's keyword-only parameters are request settings. The first of them turns it on. A rule
    that is a class is built for each answer, and its `observe` method is told each settled token.
    """

    def __init__(self) -> None:
        self._rules: list[tuple[str, object, Callable[..., Any], list[str]]] = []

    @property
    def names(self) -> list[str]:
        return [name for name, *_ in self._rules]

    def add(self, name: str, *, off: object) -> Callable[[Rule], Rule]:
        """A decorator. `off` is the value of the first setting at which the rule is skipped."""

        def register(rule: Rule) -> Rule:
            parameters = inspect.signature(rule).parameters.values()
            settings = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
            self._rules.append((name, off, rule, settings))
            return rule

        return register

    def active(self, settings: Mapping[str, Any]) -> list[Stage[Result]]:
        stages = []
        for name, off, rule, names in self._rules:
            if settings.get(names[0]) not in (None, off):
                bound = partial(rule, **{setting: settings[setting] for setting in names})
                stages.append(Stage(name, bound() if inspect.isclass(rule) else bound))
        return stages
