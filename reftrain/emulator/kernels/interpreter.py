"""Runs a Triton kernel's own source in Triton's interpreter. That is slow, so the busiest kernels have twins.

The interpreter holds bf16 as 16-bit integers, computes with those integers, and truncates into them. It is taught
here to compute in fp32 and to round.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language import core
from triton.runtime import Autotuner, JITFunction, interpreter
from triton.runtime.errors import InterpreterError

from reftrain.emulator.refusal import refuse, refusing
from reftrain.emulator.tensors import monkeypatch


def _is_bf16(value: Any) -> bool:
    return (
        isinstance(value, interpreter.TensorHandle) and value.data.dtype == np.uint16 and value.dtype.scalar.is_bf16()
    )


def _widened(value: Any) -> Any:
    if not _is_bf16(value):
        return value
    return interpreter.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(value: Any) -> Any:
    """To the nearest bf16, and ties to the even one."""
    bits = np.where(np.isnan(value.data), np.float32("nan"), value.data).view(np.uint32)
    return interpreter.TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)


def _in_fp32(operation: Callable[..., Any]) -> Callable[..., Any]:
    def compute(*operands: Any) -> Any:
        if not any(map(_is_bf16, operands)):
            return operation(*operands)
        result = operation(*map(_widened, operands))
        return result if result.data.dtype == bool else _rounded(result)

    return compute


def _teach_bf16() -> None:
    builder, reductions = interpreter.InterpreterBuilder, interpreter.ReduceOps
    cast, dot, add_up = builder.cast_impl, builder.create_dot, reductions.sum

    def rounding_cast(self: Any, source: Any, kind: Any) -> Any:
        if kind.scalar.is_bf16():
            return _rounded(cast(self, _widened(source), tl.float32))
        return cast(self, _widened(source), kind)

    def wide_sum(self: Any, terms: Any) -> Any:
        return add_up(self, terms.to(tl.float32)).to(tl.bfloat16) if terms.dtype.is_bf16() else add_up(self, terms)

    for name in ("unary_op", "binary_op", "ternary_op", "create_fma"):
        setattr(builder, name, _in_fp32(getattr(builder, name)))
    monkeypatch(
        builder,
        cast_impl=rounding_cast,
        get_bf16=lambda self, value: _rounded(self.get_fp32(value)),
        create_dot=lambda *operands: dot(*map(_widened, operands)),
        create_fp_to_fp=refusing("a Triton kernel that converts FP8, or names a rounding"),  # it would round wrongly
    )
    monkeypatch(reductions, sum=wide_sum)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _run(function: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    interpreter.GridExecutor(_rewritten(function.fn), function.arg_names, grid)(*args, **kwargs)


def _pretended_time(tuner: Autotuner, *args: Any, config: Any, **kwargs: Any) -> list[int]:
    """The largest blocks make the fewest programs."""
    return [-sum(size for size in config.kwargs.values() if isinstance(size, int))]


@cache
def _replace_compiler() -> None:
    """For the rest of this process."""
    _teach_bf16()
    monkeypatch(JITFunction, run=_run, __call__=lambda helper, *args, **kwargs: _rewritten(helper.fn)(*args, **kwargs))
    monkeypatch(Autotuner, _bench=_pretended_time)
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # a slow check, which only debugging reports
    # The tensors are in host memory already, so a kernel works on them in place.
    monkeypatch(
        interpreter.GridExecutor,
        _init_args_hst=lambda executor, args, kwargs: (args, kwargs),
        _restore_args_dev=lambda *arguments: None,
    )
    # It would do this anew for each launch and each nested call, and only for the modules that the function names.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": core}))
    # Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 no longer allows.
    monkeypatch(core.tensor, __index__=lambda scalar: int(scalar.handle.data.item()))
    monkeypatch(interpreter, _patch_lang=lambda function: SimpleNamespace(restore=lambda: None))


def interpret(name: str, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _replace_compiler()
    try:
        with np.errstate(all="ignore"):  # masked lanes may hold anything
            kernel.run(*args, grid=grid, warmup=False, **kwargs)
    except InterpreterError as error:
        refuse(f"the Triton kernel {name}, at which Triton's interpreter stops with {error}")
