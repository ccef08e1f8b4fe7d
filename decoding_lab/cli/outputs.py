"""Files that a measurement writes when it ends, and that are checked before it starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from decoding.protocol import LabError


def check_output(flag: str, path: Path, endings: Sequence[str], overwrite: bool) -> None:
    if path.suffix not in endings or not path.parent.is_dir():
        kinds = " or ".join(endings)
        raise LabError(f"--{flag} must be a {kinds} file in a folder that exists, not {path}.")
    if path.exists() and not overwrite:
        raise LabError(f"{path} exists. Choose another --{flag}, or pass --overwrite.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}.") from None
