"""Which row of a table is its header. Titles may stand above it, and prompts may look like it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from decoding.protocol import LabError
from decoding_lab.bulk.rows import PROMPT_FIELDS, no_prompt_field, plain_name

HEADER_SEARCH = 20  # rows
SAMPLE_ROWS = 2 * HEADER_SEARCH  # so that rows below a header can speak for it
NAME = re.compile(r"(?!.*[?!:。？！]|.*\.$|[\W\d]+$)\S{1,40}( \S{1,40}){0,2}")

Grid = Sequence[Sequence[str]]


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_name(cell: str) -> bool:
    """A few words, and no sentence or number."""
    return bool(NAME.fullmatch(cell.strip()))


@dataclass(frozen=True)
class Header:
    """One reading of a table: this row, split at this delimiter, names the columns."""

    grid: Grid
    delimiter: str
    index: int

    @property
    def cells(self) -> Sequence[str]:
        return self.grid[self.index]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def width(self) -> int:
        return filled(self.cells)

    @property
    def title(self) -> list[str]:
        rows = filter(filled, self.grid[: self.index])
        return [self.delimiter.join(cells).strip(f"{self.delimiter} ") for cells in rows]

    @property
    def reads_as_names(self) -> bool:
        return all(map(is_name, filter(None, self.names)))

    @property
    def fits(self) -> bool:
        """Whether most rows below have as many cells. With one column, any row does."""
        below = [cells for cells in self.grid[self.index + 1 :] if filled(cells)]
        alike = sum(len(self.cells) in (1, len(cells)) for cells in below)
        return 2 * alike > len(below)

    @property
    def above(self) -> "Header | None":
        """The row just above, unless that is empty."""
        has_one = self.index and filled(self.grid[self.index - 1])
        return Header(self.grid, self.delimiter, self.index - 1) if has_one else None

    def is_credible(self, wanted: Collection[str]) -> bool:
        naming = [cell for cell in self.cells if plain_name(cell) in wanted]
        if not naming or self.reads_as_names:
            return bool(naming)
        if self.above and self.above.width == self.width > 1:  # just another row of that table
            return False
        return self.fits or not (self.title or naming[0].startswith(" "))

    def rivals(self, first: "Header") -> bool:
        """Whether this could be the header, and `first` a title."""
        if list(map(plain_name, self.names)) == list(map(plain_name, first.names)):
            return False
        is_other_shape = (self.delimiter, self.width) != (first.delimiter, first.width)
        is_apart = not self.above and len(self.title) == len(first.title) + 1
        is_another_table = is_apart or (is_other_shape and self.width + first.width > 2)
        return self.index > first.index and is_another_table and self.reads_as_names and self.fits


def _two_readings(source: str, first: Header, second: Header) -> LabError:
    return LabError(
        f"{source} has two readings: its header may be row {first.index + 1} or row "
        f"{second.index + 1}. Remove what stands above the header, or quote each prompt."
    )


def _readings(grids: Mapping[str, Grid]) -> list[Header]:
    """From the top. Of one row's, the widest comes first."""
    readings = [
        Header(grid, delimiter, index)
        for delimiter, grid in grids.items()
        for index, cells in enumerate(grid[:HEADER_SEARCH])
        if filled(cells)
    ]
    return sorted(readings, key=lambda header: (header.index, -header.width))


def credible_headers(grids: Mapping[str, Grid], column: str | None) -> list[Header]:
    """`grids` has the first rows as each delimiter splits them, the usual one first."""
    wanted = {plain_name(column)} if column else PROMPT_FIELDS
    return [header for header in _readings(grids) if header.is_credible(wanted)]


def likely_header(grids: Mapping[str, Grid]) -> Header | None:
    """Of a table in which no column has a name that we know."""
    readings = _readings(grids)
    tables = [h for h in readings if h.width > 1 and h.fits and any(map(is_name, h.cells))]
    return next(iter([h for h in tables if h.reads_as_names] or tables or readings), None)


def _no_header(source: str) -> LabError:
    return LabError(
        f"{source} seems to have no header: its first row reads like a prompt. Put a row above it "
        "that names the prompts' column `prompt`."
    )


def find_header(source: str, grids: Mapping[str, Grid], column: str | None) -> Header:
    if not (headers := credible_headers(grids, column)):
        if not (likely := likely_header(grids)):
            raise LabError(f"{source} has no rows.")
        if not (likely.reads_as_names or (likely.fits and any(map(is_name, likely.cells)))):
            raise _no_header(source)
        error = no_prompt_field(source, column, filter(None, likely.names))
        raise LabError(f"{error} If the file has no header, put one above its first row.")
    header = headers[0]
    if rival := next((other for other in headers if other.rivals(header)), None):
        between = rival.grid[header.index : rival.index]
        title_rows = max(index for index, cells in enumerate(between) if filled(cells)) + 1
        is_set_apart = not rival.above and all(map(filled, between[:title_rows]))
        is_padded = header.width == 1 and len(between[0]) == len(rival.cells) > filled(between[0])
        if header.reads_as_names and not (is_set_apart or is_padded):
            raise _two_readings(source, header, rival)
        header = rival
    elif (above := header.above) and above.width == header.width > 1 and above.reads_as_names:
        is_prose = above.cells[1].startswith(" ") and not header.cells[1].startswith(" ")
        if not is_prose and not column:
            raise _two_readings(source, above, header)
    if not any(map(is_name, header.cells)):
        raise _no_header(source)
    return header
