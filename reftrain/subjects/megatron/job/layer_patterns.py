"""Megatron's notations for which layer is of which kind, and for which layers each pipeline stage holds."""

import ast
import re

from reftrain.errors import InputError

# Each takes a period, or a list with a 0 or a 1 for every layer, such as `([0]*3+[1]*58)`.
PATTERN_FLAGS = ("moe-layer-freq", "no-rope-freq", "window-attn-skip-freq", "linear-attention-freq")


def shortened_pattern(flag: str, pattern: str, layers: int) -> str:
    """A pattern for that many layers, which has the same kinds of layer in the order in which they first came."""
    if pattern.isdecimal():
        return str(min(int(pattern), 2))
    try:
        kinds = list(dict.fromkeys(_kinds_in(ast.parse(pattern.strip(), mode="eval").body)))
        last = kinds[-1]
    except (SyntaxError, ValueError, IndexError):
        raise InputError(f"--{flag} {pattern} is neither a number nor a list such as [0]*3+[1]*58") from None
    kinds += [last] * (layers - len(kinds))
    return f"[{','.join(map(str, kinds))}]"


def _kinds_in(expression: ast.expr) -> list[int]:
    """The list's items in order, without the repetitions that `*` makes."""
    match expression:
        case ast.BinOp(left, ast.Add(), right):
            return _kinds_in(left) + _kinds_in(right)
        case ast.BinOp(items, ast.Mult(), ast.Constant(times)) | ast.BinOp(ast.Constant(times), ast.Mult(), items):
            return _kinds_in(items) if times else []
        case ast.List():
            return list(ast.literal_eval(expression))
    raise ValueError(ast.unparse(expression))


def count_stages(layout: str) -> int:
    """Of a --pipeline-model-parallel-layout such as `Et*3|(tt|)*29,m|L`, in which `|` ends a stage."""
    repeats = re.findall(r"(\([^)]*\)|\|)\*(\d+)", layout)
    return 1 + layout.count("|") + sum(part.count("|") * (int(times) - 1) for part, times in repeats)
