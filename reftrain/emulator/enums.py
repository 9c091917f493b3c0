"""The enums and classes of Transformer Engine's extension.

Each release has other members, and checks its own lists against the extension's. So a member comes into being
when it is first named. Stand-ins go by a member's name, and refuse the names that they do not know.
"""

from functools import cache
from typing import Any

from reftrain.emulator.refusal import refuse_unless

_MODULE = "transformer_engine_torch"


def _numbered(names: str, start: int = 0) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split(), start)}


# Where the numbers matter: they are stored in checkpoints, or used as indices.
_VALUES = {
    "DType": _numbered(
        "kByte kInt16 kInt32 kInt64 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1"
    ),
    "FP8FwdTensors": _numbered(" ".join(f"GEMM{n}_INPUT GEMM{n}_WEIGHT GEMM{n}_OUTPUT" for n in (1, 2, 3))),
    "FP8BwdTensors": _numbered(" ".join(f"GRAD_OUTPUT{n} GRAD_INPUT{n}" for n in (1, 2, 3))),
    "NVTERoutingMapFormat": _numbered("BYTEMAP BITMAP_U8"),
    "NVTE_Fused_Attn_Backend": _numbered(
        "NVTE_No_Backend NVTE_F16_max512_seqlen NVTE_F16_arbitrary_seqlen NVTE_FP8", start=-1
    ),
}
_FIRST_FREE_VALUE = 100


class _Member(int):
    name: str

    @property
    def value(self) -> int:
        return int(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (int(self),)


class _GrowingEnum(type):
    __members__: dict[str, _Member]

    def __getattr__(cls, name: str) -> _Member:
        if name.startswith("_"):
            raise AttributeError(name)
        value = _VALUES.get(cls.__name__, {}).get(name, _FIRST_FREE_VALUE + len(cls.__members__))
        member: _Member = int.__new__(cls, value)  # type: ignore[arg-type]
        member.name = name
        cls.__members__[name] = member
        setattr(cls, name, member)
        return member

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        """An enum finds a member by its value. Anything else was meant to make an instance of a class."""
        known = {**_VALUES.get(cls.__name__, {}), **cls.__members__}
        names = [name for name, value in known.items() if args == (value,)]
        refuse_unless(names, f"{_MODULE}.{cls.__name__}")
        return getattr(cls, names[0])


@cache
def named(name: str) -> Any:
    return _GrowingEnum(name, (_Member,), {"__members__": {}, "__module__": _MODULE})
