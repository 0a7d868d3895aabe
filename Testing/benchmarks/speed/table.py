"""The benchmark's rows, and their Markdown table."""

import re
from dataclasses import dataclass, field

from benchmarks.speed.measure import Timing

PYTHON, COMMAND, HEADLESS, PANEL, EXPLORER = "Python", "command", "headless", "CombinerSeg", "RuleExplorer"
TITLES = ("Feature", "Through", "Input", "Cold", "Warm", "GB", "Growth", "Peer or baseline: its time, ratio")
TARGET_SPEEDUP = 2
TABLE_PATTERN = re.compile(r"(<!-- table -->\n).*?(<!-- end of table -->)", re.DOTALL)


@dataclass(frozen=True)
class Row:
    feature: str
    interface: str
    input: str
    size: float
    """The size of the job, in any unit that the feature's other rows share."""
    timing: Timing
    peers: dict[str, Timing] = field(default_factory=dict)

    @classmethod
    def from_json(cls, row):
        peers = {name: Timing(**timing) for name, timing in row["peers"].items()}
        return cls(**row | {"timing": Timing(**row["timing"]), "peers": peers})


def format_table(rows):
    """Group the rows by feature and interface. Growth is relative to the first row of a group."""
    groups, lines = {}, [TITLES, ["---"] * len(TITLES)]
    for row in rows:
        groups.setdefault((row.feature, row.interface), []).append(row)
    for first, *others in groups.values():
        lines.append([first.feature, first.interface, *_format_cells(first, "")])
        lines += [["", "", *_format_cells(row, _format_growth(first, row))] for row in others]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def replace_table(page, table):
    """Return `page` with `table` between its markers."""
    if not TABLE_PATTERN.search(page):
        raise ValueError("the page has no <!-- table --> and <!-- end of table --> lines")
    return TABLE_PATTERN.sub(lambda match: match[1] + table + match[2], page)


def _format_cells(row, growth):
    timing = row.timing
    peers = [
        f"{name}: {_format_time(peer.seconds, peer)}, {_format_ratio(peer.seconds / timing.seconds)}"
        for name, peer in row.peers.items()
    ]
    peak = f"{timing.peak:.2f}" if timing.peak else ""
    return (
        row.input,
        _format_time(timing.cold, timing),
        _format_time(timing.warm, timing),
        peak,
        growth,
        "; ".join(peers) or "None",
    )


def _format_growth(first, row):
    time_ratio, size_ratio = row.timing.seconds / first.timing.seconds, row.size / first.size
    return f"{_format_number(time_ratio)}x for {_format_number(size_ratio)}x"


def _format_ratio(ratio):
    return f"{_format_number(ratio)}x" if ratio >= TARGET_SPEEDUP else f"**{_format_number(ratio)}x**"


def _format_time(seconds, timing):
    if seconds is None:
        return ""
    return "≈" * timing.extrapolated + (
        f"{_format_number(1000 * seconds)} ms" if seconds < 0.1 else f"{_format_number(seconds)} s"
    )


def _format_number(value):
    """Keep two significant digits, or all digits before the decimal point."""
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}"
