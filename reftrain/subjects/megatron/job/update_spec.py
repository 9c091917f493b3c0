"""The update that a rank checks its optimizer against. Ranks import this, so it reads no flags."""

import re
from dataclasses import dataclass

from reftrain.config.spec import OptimizerSpec, ScheduleSpec

_DECOUPLED = ("embedding.word_embeddings.weight", "output_layer.weight")


@dataclass(frozen=True)
class Update:
    global_batch: int
    optimizer: OptimizerSpec
    rate: ScheduleSpec
    decoupled_rate: ScheduleSpec
    last_decay: tuple[float, str] | None  # for WSD: its length in samples, and its style
    weight_decay: ScheduleSpec  # it goes from its start to its end as a rate would
    decays_qk_norms: bool
    decays_embeddings: bool

    def schedule_of(self, name: str) -> ScheduleSpec:
        return self.decoupled_rate if name.endswith(_DECOUPLED) else self.rate

    def decays(self, name: str, dimensions: int) -> bool:
        if self.decays_qk_norms and re.search(r"[qk]_layernorm\.", name):
            return True
        return dimensions > 1 and not name.endswith(".bias") and (self.decays_embeddings or "embedding" not in name)
