"""How far a run differs from a repeat of itself, which is how far two arms may differ by chance."""

from dataclasses import dataclass, field

from reftrain.checks.differences import run_differences
from reftrain.checks.losses import Tolerance, agreements
from reftrain.checks.peaks import readings
from reftrain.checks.soundness import are_a_pair, is_sound
from reftrain.checks.verdict import Verdict, rule
from reftrain.config.arms import Arm
from reftrain.record.model import Record, in_mib

MULTIPLE = 4
_WIDEST_TOLERANCE = 0.05  # wider than this, and real faults pass


@dataclass(frozen=True)
class Spread:
    """What is allowed. Without a usable repeat, the defaults."""

    losses: Tolerance = field(default_factory=Tolerance)
    peak_bytes: float = 0.0
    repeats_its_bits: bool | None = None

    def expects_equal_bits(self, run: Record) -> bool:
        """A repeat knows better than the settings."""
        return run.expected.deterministic if self.repeats_its_bits is None else self.repeats_its_bits

    def tolerance_for(self, reference: Record, run: Record) -> Tolerance:
        if reference.has("steps") and run.has("steps") and self.expects_equal_bits(run):
            return Tolerance(0, "for runs that repeat their bits")
        return self.losses


NO_REPEAT = Spread()


def measure_spread(twin: Record, repeat: Record, arm: Arm) -> tuple[Spread, Verdict]:
    def unusable(*reasons: str) -> tuple[Spread, Verdict]:
        return NO_REPEAT, Verdict("no verdict", list(reasons))

    for verdict in (is_sound(repeat, arm=arm), are_a_pair(twin, repeat, arms=(arm, arm))):
        if verdict.outcome in ("failed", "no verdict"):
            return unusable(f"it is not a sound repeat of {twin.name}", *verdict.details)
    found = agreements(twin, repeat, tolerance=0)
    if not found or max(agreement.last_step for agreement in found) < repeat.start + 2:
        return unusable(f"it shares no loss with {twin.name} beyond the first step")
    in_loss = max(agreement.largest for agreement in found)
    if not MULTIPLE * in_loss <= _WIDEST_TOLERANCE:
        return unusable(f"its losses differ from {twin.name}'s by {in_loss:.1e}, too much to judge anything by")
    in_peak = max((abs(theirs.bytes - ours.bytes) for theirs, ours in readings(twin, repeat)), default=0.0)
    same = None
    if twin.has("steps", "states") and repeat.has("steps", "states") and twin.last_step == repeat.last_step:
        same = not any(run_differences(twin, repeat))

    spread = Spread(Tolerance(MULTIPLE * in_loss, f"{MULTIPLE} times the repeat's spread"), MULTIPLE * in_peak, same)
    seen = f"over {found[0].steps:,} steps, it differs from {twin.name} by up to {in_loss:.1e} in the loss"
    return spread, Verdict("passed", [seen + (f" and {in_mib(in_peak)} in the peak" if in_peak else "")])


@rule("the repeat shows how far a run differs from itself")
def shows_the_spread(twin: Record, repeat: Record, arm: Arm) -> Verdict:
    return measure_spread(twin, repeat, arm)[1]
