"""`decoding-lab compare`."""

from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from decoding_lab.backends import open_lanes
from decoding_lab.cli.flags import ModelFlags, RequestFlags, Switch, given, load
from decoding_lab.cli.terminal import inert, print_json, report_problems
from decoding_lab.records import Record
from decoding_lab.results.comparison import COMPARISON_FORMAT
from decoding_lab.results.figures import agreement, speed_line
from decoding_lab.settings.lanes import lane_requests, parse_lane


def _against_first(record: Record, first: Record) -> str:
    parts = []
    ours, theirs = (lane["stats"]["tokens_per_second"] for lane in (record, first))
    if ours and theirs:
        parts.append(f"{ours / theirs:.2f}x the speed of lane 1")
    if relation := agreement(record, first):
        parts.append(relation)
    return ", ".join(parts)


def _table(titles: list[str], records: list[Record]) -> Table:
    table = Table(expand=True, show_lines=True)
    for number, title in enumerate(titles, 1):
        table.add_column(
            Text(inert(f"{number}. {title or 'shared settings'}")), ratio=1, overflow="fold"
        )
    table.add_row(*(Text(inert(record["text"])) for record in records))
    comparisons = ["", *(_against_first(record, records[0]) for record in records[1:])]
    figures = zip(map(speed_line, records), comparisons, strict=False)
    table.add_row(*(Text("\n".join(lines).strip(), style="dim") for lines in figures))
    return table


def compare(
    prompt: str,
    *,
    lane: Annotated[list[str], Parameter(json_list=False, json_dict=False)],
    json: Switch = False,
    settings: RequestFlags = None,
    model: ModelFlags = None,
) -> int:
    """Answer a prompt in lanes, side by side. They share a seed and run one at a time.

    Args:
        prompt: What to answer.
        lane: Settings that override the shared ones, as 'guidance_scale=1.5,top_k=0' or a JSON
            object; '' overrides none. Give it once for each lane.
        json: Print the lanes' records instead of a table.
    """
    requests = lane_requests({**given(settings), "prompt": prompt}, list(map(parse_lane, lane)))
    titles = [
        request.get("lane_name") or text for request, text in zip(requests, lane, strict=True)
    ]
    records: list[Record] = []
    console = Console(quiet=json)
    streams = open_lanes(load(model, requests), requests)
    with Live(console=console, refresh_per_second=2, transient=console.is_terminal) as live:
        for stream in streams:
            for record in stream:
                if console.is_terminal:
                    live.update(_table(titles, [*records, record]))
            records.append(record)
    console.print(_table(titles, records))
    if json:
        print_json({"format": COMPARISON_FORMAT, "lanes": records})
    for number, record in enumerate(records, 1):
        report_problems(record, f"Lane {number}: ")
    return int(any("error" in record for record in records))
