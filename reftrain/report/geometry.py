"""Where the HTML pages draw their charts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from reftrain.record.explanation import ACTIVATIONS, Explanation, Footprint, total
from reftrain.record.model import Phase
from reftrain.report.results import Figures, highest_of_each_kind

# Loss curves. Runs that agree share one curve, since a second would only hide the first.

LOSS_WIDTH, LOSS_HEIGHT = 470, 190  # of the plotting area
_MOST_POINTS = 2 * LOSS_WIDTH
_MOST_DOTS = 40
_LARGEST = 1e300  # beyond this, an axis's own arithmetic would overflow


@dataclass(frozen=True)
class Curve:
    cases: list[str]
    losses: dict[int, float]


@dataclass(frozen=True)
class Line:
    style: int  # the curve's place in the legend
    path: str
    dots: list[tuple[float, float]]
    gaps: list[float]  # where a value is not finite


@dataclass(frozen=True)
class Chart:
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def curves(runs: Sequence[Figures]) -> list[Curve]:
    """The longest run of each kind, with the runs that have its very losses at all their steps."""
    found: list[Curve] = []
    for run in sorted((run for run in runs if run.losses), key=lambda run: -len(run.losses)):
        for curve in found:
            if all(curve.losses.get(step) == loss for step, loss in run.losses.items()):
                curve.cases.append(run.case)
                break
        else:
            found.append(Curve([run.case], run.losses))
    return sorted(found, key=lambda curve: (-len(curve.cases), -len(curve.losses)))


def relative_differences(found: Sequence[Curve]) -> list[dict[int, float]]:
    """Of each curve from the first, which shows what is too small to see in the curves themselves."""
    first = found[0].losses
    return [
        {step: (loss - first[step]) / abs(first[step]) for step, loss in curve.losses.items() if first.get(step)}
        for curve in found
    ]


def _ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    """Round values that enclose the range."""
    if high - low <= max(1e-12 * abs(high), 1e-300):
        margin = max(abs(high) / 100, smallest) or 1
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(smallest, next(unit * times for times in (1, 2, 5, 10, 20) if unit * times * 5 >= high - low))
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _drawable(value: float) -> bool:
    return abs(value) < _LARGEST


def _thinned(values: Mapping[int, float]) -> list[tuple[int, float]]:
    """A long curve keeps the extremes of each stretch, so that no spike and no NaN is lost."""
    points, kept = sorted(values.items()), []
    size = math.ceil(2 * len(points) / _MOST_POINTS) or 1
    for start in range(0, len(points), size):
        stretch = points[start : start + size]
        finite = sorted((point for point in stretch if _drawable(point[1])), key=lambda point: point[1])
        broken = [point for point in stretch if not _drawable(point[1])]
        kept += sorted(dict(finite[:1] + finite[-1:] + broken[:1]).items())
    return kept


def loss_chart(series: Sequence[Mapping[int, float]]) -> Chart:
    steps = [step for values in series for step in values] or [0]
    finite = [value for values in series for value in values.values() if _drawable(value)] or [0]
    xs, ys = _ticks(min(steps), max(steps), smallest=1), _ticks(min(finite), max(finite))

    def x(step: float) -> float:
        return round(LOSS_WIDTH * (step - xs[0]) / (xs[-1] - xs[0]), 1)

    def y(value: float) -> float:
        return round(LOSS_HEIGHT * ((ys[-1] - value) / (ys[-1] - ys[0])), 1)

    lines = []
    for style, values in enumerate(series):
        points = _thinned(values)
        pieces = [
            [(x(step), y(value)) for step, value in piece]
            for drawable, piece in groupby(points, key=lambda point: _drawable(point[1]))
            if drawable
        ]
        path = " ".join("M" + " ".join(f"{across},{down}" for across, down in piece) for piece in pieces)
        dots = [dot for piece in pieces for dot in piece if len(points) <= _MOST_DOTS or len(piece) == 1]
        lines.append(Line(style, path, dots, [x(step) for step, value in points if not _drawable(value)]))
    return Chart(lines, [(x(tick), f"{tick:,.0f}") for tick in xs], [(y(tick), f"{tick:.7g}") for tick in ys])


# Stacked bars of memory.

# The page's colour for a term is that of the first word found in its name.
_COLOURS = {
    "dequantized": "dequantized",
    "concatenated": "concatenated",
    "again": "again",
    "second time": "again",
    "temporaries": "temporaries",
    "fp8": "fp8",
    "fp4": "fp8",
    **{owner: owner for owner in ("weights", "gradients", "masters", "moments", "unexplained")},
}


@dataclass(frozen=True)
class Segment:
    name: str
    colour: str
    bytes: int
    start: float  # in percent of the scale, like the width
    width: float


@dataclass(frozen=True)
class Bar:
    name: str
    bytes: int
    segments: list[Segment]


def _bar(name: str, terms: Mapping[str, int], scale: int) -> Bar:
    sizes = {term: size for term, size in terms.items() if size > 0}
    segments = []
    for (term, size), start in zip(sizes.items(), accumulate(sizes.values(), initial=0), strict=False):
        colour = next((colour for word, colour in _COLOURS.items() if word in term.lower()), "other")
        segments.append(Segment(term, colour, size, round(100 * start / scale, 2), round(100 * size / scale, 2)))
    return Bar(name, sum(terms.values()), segments)


def _terms(phase: Phase) -> dict[str, int]:
    owners = {owner.replace("mxfp8", "MXFP8 weights"): size for owner, size in phase.owners.items()}
    if owners.get("unexplained") == phase.resting_bytes:  # until Megatron has loaded, no owner is known
        return {"at rest": phase.resting_bytes, ACTIVATIONS: phase.peak_bytes - phase.resting_bytes}
    return owners | {ACTIVATIONS: phase.peak_bytes - sum(owners.values())}


def _scale(runs: Sequence[Figures]) -> int:
    return max(run.peak_bytes or 1 for run in runs)


def peak_bars(runs: Sequence[Figures]) -> list[Bar]:
    """A bar for each run, at its highest."""
    bars = []
    for run in runs:
        highest = max(run.phases, key=lambda phase: phase.peak_bytes, default=None)
        rest = min(run.resting_bytes or 0, run.peak_bytes or 0)
        undivided = {"at rest": rest, ACTIVATIONS if rest else "peak": (run.peak_bytes or 0) - rest}
        bars.append(_bar(run.case, _terms(highest) if highest else undivided, _scale(runs)))
    return bars


def phase_bars(runs: Sequence[Figures]) -> dict[tuple[str, ...], list[Bar]]:
    """A bar for the highest phase of each kind, by the cases that have just these bars."""
    cases: dict[str, list[str]] = {}
    panels = {}
    for run in runs:
        highest = highest_of_each_kind(run.phases)
        if bars := [_bar(kind, _terms(phase), _scale(runs)) for kind, phase in highest.items()]:
            cases.setdefault(repr(bars), []).append(run.case)
            panels[repr(bars)] = bars
    return {tuple(cases[key]): bars for key, bars in panels.items()}


def ledger_bars(explanation: Explanation) -> list[Bar]:
    stacks = explanation.stacks()
    scale = max(sum(terms.values()) for terms in stacks.values())
    return [_bar(name, terms, scale) for name, terms in stacks.items()]


def legend(bars: Iterable[Bar]) -> dict[str, str]:
    """Each term's colour, in the order of the bar with the most terms."""
    fullest_first = sorted(bars, key=lambda bar: -len(bar.segments))
    return {segment.name: segment.colour for bar in fullest_first for segment in bar.segments}


# A traced job's memory over time.

TIMELINE_WIDTH, TIMELINE_HEIGHT = 480, 150
# Each kind of phase has a width of its own, so that arms and stages line up.
_SHARES = {"build": 1, "load": 2, "step": 4, "evaluation": 2, "save": 1}


@dataclass(frozen=True)
class Stretch:
    title: str
    middle: float
    end: float
    outline: str  # an SVG path
    reserved: str  # likewise
    is_load: bool


@dataclass(frozen=True)
class Timeline:
    title: str
    peak_bytes: int
    reserved_bytes: int | None
    stretches: list[Stretch]


def scale_of(explanation: Explanation) -> int:
    """The GPU's capacity is always in the picture."""
    highest = max(
        stage.reserved_bytes or stage.peak_bytes or 1 for arm in explanation.arms.values() for stage in arm.stages
    )
    return max(highest, explanation.capacity_bytes or 0)


def outside_band(explanation: Explanation) -> list[float]:
    """The heights of the capacity, and of what it leaves to torch's allocator at the most and at the least."""
    capacity, scale = explanation.capacity_bytes or 0, scale_of(explanation)
    return [height_of(max(capacity - size, 0), scale) for size in (0, *total(explanation.outside_bytes.values()))]


def height_of(size: int, scale: int) -> float:
    return round(TIMELINE_HEIGHT * (1 - size / scale), 1)


def _outline(sizes: list[int], start: float, width: float, scale: int) -> str:
    steps = "".join(
        f" V{height_of(size, scale)} H{start + width * (number + 1) / len(sizes):.1f}"
        for number, size in enumerate(sizes)
    )
    return f"M{start:.1f},{TIMELINE_HEIGHT}{steps} V{TIMELINE_HEIGHT} Z"


def _timeline(title: str, stage: Footprint, scale: int) -> Timeline:
    unit = TIMELINE_WIDTH / sum(_SHARES[phase.name] for phase in stage.phases)
    stretches, start = [], 0.0
    reserved = iter(stage.reserved_timeline)
    for phase, sizes in zip(stage.phases, stage.timeline, strict=True):
        width = unit * _SHARES[phase.name]
        name = {"step": f"step {phase.iteration}", "evaluation": "eval"}.get(phase.name, phase.name)
        outlines = [_outline(each, start, width, scale) for each in (sizes, next(reserved, []))]
        middle, end = round(start + width / 2, 1), round(start + width, 1)
        stretches.append(Stretch(name, middle, end, outlines[0], outlines[1], phase.name == "load"))
        start += width
    return Timeline(title, stage.peak_bytes or 0, stage.reserved_bytes, stretches)


def timelines(explanation: Explanation) -> list[list[Timeline]]:
    """For each stage, one for each arm."""
    scale = scale_of(explanation)
    by_arm = [
        [_timeline(explanation.title_of(name), stage, scale) for stage in arm.stages]
        for name, arm in explanation.arms.items()
    ]
    return [list(stage) for stage in zip(*by_arm, strict=True)]
