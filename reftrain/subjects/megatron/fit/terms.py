"""Names for a traced rank's bytes. They are the formulas' names, where those have one."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor

from reftrain.config.terms import Owner
from reftrain.emulator.device import LIBRARY_CACHES
from reftrain.probe.meter import Live
from reftrain.record.explanation import ACTIVATIONS, LIBRARIES

_OTHER = "kept between steps"
_TEMPORARIES = "load: temporaries"
_AGAIN = "load: moments allocated again"
# By the file that allocates them.
_LOAD_TERMS = {
    "dist_checkpointing/utils.py": "load: FP8 weights dequantized",
    "core/fp8_utils.py": "load: FP8 weights dequantized",
    "transformer/mlp.py": "load: fc1's halves concatenated",
    "transformer/utils.py": "load: fc1's halves concatenated",
    "moe/experts.py": "load: fc1's halves concatenated",
    "optimizer/distrib_optimizer.py": _AGAIN,
    "optimizer/optimizer.py": _AGAIN,
}
_BUFFERS = "distributed/param_and_grad_buffer.py"


class Terms:
    """`held` says who owns what at the end of a phase."""

    def __init__(self, held: Mapping[Owner, list[Tensor]], weights: str, quantized: str) -> None:
        names = {"weights": f"{weights} weights", "mxfp8": f"{quantized} weights"}
        self._twice = f"{weights} weights, a second time"
        self._order = [names["weights"], self._twice, names["mxfp8"], "gradients", "masters", "moments"]
        self._order += [*dict.fromkeys(_LOAD_TERMS.values()), _TEMPORARIES, _OTHER, LIBRARIES, ACTIVATIONS]
        self._owners = {
            id(tensor.untyped_storage()): names.get(owner, owner)
            for owner, tensors in held.items()
            for tensor in tensors
        }

    def _name(self, live: Live) -> str | None:
        file = live.origin[0][0] if live.origin else ""
        if file in LIBRARY_CACHES:
            return LIBRARIES
        storage = live.storage()
        if storage is None:
            return None
        return self._owners.get(id(storage)) or (self._twice if file.endswith(_BUFFERS) else None)

    def _sorted(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {name: sizes[name] for name in self._order if sizes.get(name)}

    def _sum(self, alive: Iterable[Live], unnamed: str) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for live in alive:
            sizes[self._name(live) or unnamed] += live.size
        return self._sorted(sizes)

    def at_rest(self, alive: Iterable[Live]) -> dict[str, int]:
        return self._sum(alive, _OTHER)

    def at_work(self, alive: Iterable[Live]) -> dict[str, int]:
        return self._sum(alive, ACTIVATIONS)

    def while_loading(self, alive: Iterable[Live], afterwards: Mapping[str, int]) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        for live in alive:
            file = live.origin[0][0] if live.origin else ""
            by_file = next((name for ending, name in _LOAD_TERMS.items() if file.endswith(ending)), _TEMPORARIES)
            sizes[self._name(live) or by_file] += live.size
        # Adam may replace its state once more after the peak. One copy is then the state itself.
        for owner in ("moments", "masters"):
            replaced = min(sizes[_AGAIN], max(0, afterwards.get(owner, 0) - sizes[owner]))
            sizes[owner] += replaced
            sizes[_AGAIN] -= replaced
        return self._sorted(sizes)
