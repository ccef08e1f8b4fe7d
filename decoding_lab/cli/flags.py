"""The settings as command-line flags, and the loading that they ask for."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict

from cyclopts import Parameter
from pydantic.fields import FieldInfo

from decoding.protocol import LabError
from decoding_lab.cli.terminal import say
from decoding_lab.figures import model_line
from decoding_lab.lab import Lab, load_lab, prepare
from decoding_lab.model_settings import ModelSettings
from decoding_lab.planning import make_plan
from decoding_lab.settings import Request, Settings
from decoding_lab.validation import parse

_FreeText = Annotated[str, Parameter(allow_leading_hyphen=True)]
_Json = Annotated[str, Parameter(metavar="JSON")]
_SPELLINGS: dict[str, Any] = {
    "system_prompt": _FreeText,
    "negative_prompt": _FreeText,
    "prefix_token_ids": _Json,
    "logit_bias": _Json,
    "stop": Annotated[list[str], Parameter(json_list=False, allow_leading_hyphen=True)],
}


def _flag(name: str, field: FieldInfo) -> Any:
    default = "" if field.default is None else f" [default: {field.default}]"
    kind = _SPELLINGS.get(name, field.annotation)
    return Annotated[kind, Parameter(help=f"{field.description}{default}")]


# A dictionary holds only the flags that were typed.
_fields = {name: _flag(name, field) for name, field in Settings.model_fields.items()}
_Typed = TypedDict("_Typed", _fields, total=False)  # type: ignore[misc]

ModelFlags = Annotated[ModelSettings | None, Parameter(name="*", group="Model")]
RequestFlags = Annotated[_Typed | None, Parameter(name="*", group="Request")]


def given(flags: Mapping[str, Any] | None) -> dict[str, Any]:
    """The request settings that were typed, once they are known to be valid."""
    return parse(Settings, flags or {}).model_dump(exclude_unset=True)


def load(flags: ModelSettings | None, requests: Sequence[Mapping[str, Any]] = ()) -> Lab:
    """Load the models, unless one of `requests` is already known to fail on them."""

    def check_each(check: Any) -> None:
        for number, request in enumerate(requests, 1):
            try:
                check(request)
            except LabError as error:
                raise LabError(f"Lane {number}: {error}" if len(requests) > 1 else error) from None

    flags = flags or parse(ModelSettings, {})
    check_each(lambda request: parse(Request, request))
    setup = prepare(flags)
    check_each(lambda request: make_plan(parse(Request, request), setup))
    lab = load_lab(setup)
    say(f"Loaded {model_line(lab.model)}.")
    return lab
