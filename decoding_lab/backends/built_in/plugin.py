"""Loads the user's own Python file. Only the operator can name one, so it is trusted."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from itertools import count
from pathlib import Path

from decoding.protocol import LabError, in_brief, log
from decoding_lab.backends.processor import Processor

_module_names = (f"decoding_lab_plugin_{number}" for number in count())


def load_plugin(path: str) -> dict[str, Processor]:
    if not Path(path).is_file():
        raise LabError(f"plugin must be a Python file, and there is no file {path}.")
    name = next(_module_names)
    loader = SourceFileLoader(name, path)
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # where dataclasses look
    try:
        # From its source: a cached compilation can miss an edit made within the same second.
        exec(loader.source_to_code(Path(path).read_bytes(), path), vars(module))
    except (Exception, SystemExit) as error:
        log.exception(f"The plug-in {path} failed")
        problem = f"{type(error).__name__}: {in_brief(error)}"
        raise LabError(f"The plug-in {path} failed as it loaded: {problem}") from error
    processors = getattr(module, "PROCESSORS", None)
    if not (isinstance(processors, dict) and processors):
        raise LabError(f'{path} needs a dict of its processors, as in PROCESSORS = {{"f": f}}.')
    for key, source in processors.items():
        if not (isinstance(key, str) and key.isidentifier() and callable(source)):
            raise LabError(
                f"In {path}, PROCESSORS[{key!r}] must be a function, a class or a callable object, "
                "under a name of letters, digits and underscores."
            )
    return {key: Processor(key, source) for key, source in processors.items()}
