"""An explanation as text: a table, a stacked picture and a sentence."""

import textwrap
from collections.abc import Iterator
from itertools import accumulate, pairwise

from reftrain.record.explanation import ACTIVATIONS, LIBRARIES, Explanation, Footprint, Suggestion
from reftrain.record.model import mib
from reftrain.report.results import highest_of_each_kind, most
from reftrain.report.text import aligned, decimals_for

_WIDTH = 100
_BAR = 72
# Letters, not colours, so that the picture survives a log file and a bug report.
_LETTERS = {
    "bf16 weights": "W",
    "fp32 weights": "W",
    "fp16 weights": "W",
    "bf16 weights, a second time": "w",
    "fp16 weights, a second time": "w",
    "fp32 weights, a second time": "w",
    "FP4 weights": "4",
    "FP8 weights": "8",
    "MXFP8 weights": "8",
    "gradients": "G",
    "masters": "M",
    "moments": "A",
    "load: FP8 weights dequantized": "d",
    "load: fc1's halves concatenated": "c",
    "load: moments allocated again": "a",
    "load: temporaries": "t",
    "kept between steps": "k",
    LIBRARIES: "L",
    ACTIVATIONS: ".",
}


def _table(explanation: Explanation, decimals: int) -> list[str]:
    arms = list(explanation.arms.values())
    rows = [["MiB", *map(explanation.title_of, explanation.arms)]]

    def add(label: str, sizes: list[int | None]) -> None:
        if any(sizes):
            rows.append([label, *(mib(size, decimals) for size in sizes)])

    def add_terms(terms: list[dict[str, int]]) -> None:
        names = dict.fromkeys(name for each in sorted(terms, key=len)[::-1] for name in each)
        for name in names:
            add(f"  {name}", [each.get(name) for each in terms])

    if len(arms[0].stages) > 1:
        rows.append(["On the fullest pipeline stage", *(f"stage {arm.stage}" for arm in arms)])
    add("At rest", [arm.resident_bytes for arm in arms])
    add_terms([arm.resident for arm in arms])
    is_traced = any(arm.stages for arm in arms)
    add(
        "Libraries' workspaces" if is_traced else "Transformer Engine's dummy gradients",
        [arm.library_bytes for arm in arms],
    )
    add("Load peak", [arm.load_peak_bytes for arm in arms])
    add_terms([arm.loading or {} for arm in arms])
    add("Peak", [arm.peak_bytes for arm in arms])
    add_terms([{kind: phase.peak_bytes for kind, phase in highest_of_each_kind(arm.phases).items()} for arm in arms])
    add("Reserved by torch's allocator", [arm.reserved_bytes for arm in arms])
    if len(arms[0].stages) > 1:
        rows.append(["Peak by pipeline stage", *[""] * len(arms)])
        add_terms(
            [{f"stage {number}": stage.peak_bytes or 0 for number, stage in enumerate(arm.stages)} for arm in arms]
        )
    add("Max reserved", [most(phase.reserved_bytes for phase in arm.phases) for arm in arms])
    add("nvidia-smi", [most(phase.nvml_bytes for phase in arm.phases) for arm in arms])
    return aligned(rows, labels=1)


def _picture(stacks: dict[str, dict[str, int]], largest: int, decimals: int) -> Iterator[str]:
    for arm, terms in stacks.items():
        edges = (round(_BAR * total / largest) for total in accumulate(terms.values(), initial=0))
        bar = "".join(
            _LETTERS[name] * (stop - start) for name, (start, stop) in zip(terms, pairwise(edges), strict=True)
        )
        yield f"{arm:<{max(12, *(len(name) + 1 for name in stacks))}}{bar} {mib(sum(terms.values()), decimals)}"
    used = [name for name in _LETTERS if any(terms.get(name) for terms in stacks.values())]
    line = " " * 10
    for entry in (f"  {_LETTERS[name]} {name}" for name in used):
        if len(line + entry) > _WIDTH:
            yield line
            line = " " * 10
        line += entry
    yield line


def _lines_at_the_peak(title: str, arm: Footprint, decimals: int) -> list[str]:
    phase = arm.peak_phase
    rows = [[f"Allocated by, at the peak of {title}", "Tensors", "MiB"]]
    rows += [[f"  {line.line}", f"{line.count:,}", mib(line.bytes, decimals)] for line in phase.largest_at_peak]
    others = phase.peak_bytes - sum(line.bytes for line in phase.largest_at_peak)
    return aligned([*rows, ["  other lines", "", mib(others, decimals)]], labels=1)


def _outside(explanation: Explanation, decimals: int) -> list[str]:
    parts = explanation.outside_bytes
    rows = [["Outside torch's allocator, MiB", "At least", "At most"]]
    rows += [[f"  {name}", *(mib(end, decimals) for end in size)] for name, size in parts.items()]
    return aligned(rows, labels=1)


def wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def _suggestions(suggestions: list[Suggestion]) -> Iterator[str]:
    yield "Each of these changes was traced alone. The cheapest kind comes first, but no speed is predicted."
    if any(word in each.change for word in ("--ranks", "--without") for each in suggestions):
        yield "Of their flags, --ranks is the number of GPUs, and --without removes a flag. Megatron has neither."
    for suggestion in suggestions:
        yield f"  {suggestion.change}"
        for text in (suggestion.verdict, *(f"Warning: {warning}" for warning in suggestion.warnings)):
            yield from wrapped(text, " " * 6)


def render(explanation: Explanation) -> str:
    stacks = explanation.stacks()
    largest = max(sum(terms.values()) for terms in stacks.values())
    decimals = decimals_for(largest)
    heading = [f"{explanation.trainer}, on the fullest of {explanation.ranks:,} ranks"]
    figures = [heading, _table(explanation, decimals), list(_picture(stacks, largest, decimals))]
    verdict = [wrapped(paragraph) for paragraph in explanation.verdict.split("\n")]
    warnings = [wrapped(f"Warning: {warning}") for warning in explanation.warnings]
    if explanation.own_arm:
        own = explanation.own_arm
        title = dict(zip(explanation.arms, stacks, strict=True))[own]
        lines = _lines_at_the_peak(title, explanation.arms[own], decimals)
        suggestions = [list(_suggestions(explanation.suggestions))] if explanation.suggestions else []
        sections = [*verdict, *suggestions, *warnings, *figures, lines, _outside(explanation, decimals)]
        sources = [
            "Megatron was traced: it ran without values, and torch's allocator was replayed over its allocations.",
            "What lies outside the allocator is predicted. At rest means between steps.",
        ]
    else:
        sections = [*figures, *verdict]
        labels = {"resident_bytes": "At rest", "load_peak_bytes": "Load peak", "peak_bytes": "Peak"}
        sources = [f"{labels[figure]}: {how}." for figure, how in explanation.figures.items()]
    sections.append(wrapped(" ".join(sources + explanation.notes)))
    sections += [[explanation.advice]] if explanation.advice else []
    return "\n\n".join("\n".join(lines) for lines in sections)
