"""What differs between Megatron's releases. docs/architecture.md says how to add one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version


@dataclass(frozen=True)
class Release:
    """The defaults are those of 0.14."""

    newest: str = "0.14.0"  # patch release
    marker: str | None = None  # an argument that earlier releases lack, by which its logs are known
    transformer_engine: str = "2.8.0"  # the one that it is tested with
    pins: tuple[str, ...] = ("2.7",)  # the Transformer Engine in its lock file; a checkout with another is not it
    resiliency: str | None = None  # the nvidia-resiliency-ext that its --async-save needs
    resiliency_torch: str | None = None  # the torch which that needs, if reftrain allows an older one
    wheel_trains: bool = False  # and does not hold megatron.core alone
    portable_checkpoints: tuple[str, ...] = ()  # the flags for a checkpoint that loads with gather flipped
    ungrouped_experts: tuple[str, ...] = ()  # the flags for experts that each have GEMMs of their own
    counts_first_loss_twice: bool = False  # the first step's log line does not reset the running mean
    null_tokenizer_adds: int = 1  # tokens, to --vocab-size
    own_init_spares_embeddings: bool = True  # with --embedding-init-method-std, they get no weight decay
    # For predicting its memory.
    grouped_experts_take_bias: bool = False
    router_has_bias: bool = False  # unless --disable-bias-linear
    expert_tensor_split_has_own_buffers: bool = False
    reuse_holds_plain_weights_twice: bool = True  # it allocates the parameter buffer, but leaves the weights outside it
    stores_optimizer_by_parameter: bool = True  # and not flat, so a load joins fc1's halves for the optimizer too
    update_drops_blockwise_columns: bool = True  # until the next backward pass
    streams_its_load: bool = False  # it quantizes each weight as it reads it, and so makes no dequantized copy

    @property
    def name(self) -> str:
        return ".".join(map(str, series(self.newest)))


RELEASES = [Release()]


def _add(newest: str, marker: str, **changes: Any) -> None:
    """`changes` are against the release before it."""
    RELEASES.append(replace(RELEASES[-1], newest=newest, marker=marker, **changes))


_add(
    "0.15.3",
    "dist_ckpt_optim_fully_reshardable",
    pins=("2.9",),
    portable_checkpoints=("--dist-ckpt-optim-fully-reshardable",),
    grouped_experts_take_bias=True,
    router_has_bias=True,
    stores_optimizer_by_parameter=False,
)
_add(
    "0.16.1",
    "log_memory_interval",
    transformer_engine="2.12.0",
    pins=("2.12",),
    counts_first_loss_twice=True,
    own_init_spares_embeddings=False,
    update_drops_blockwise_columns=False,
)
_add(
    "0.17.1",
    "async_ckpt_cpu_priority",
    pins=("2.14",),
    resiliency="0.6.0",
    wheel_trains=True,
    reuse_holds_plain_weights_twice=False,
)
# With Transformer Engine 2.16.1 or later it cannot save MXFP8 experts.
_add("0.18.2", "start_eval_at_iter", pins=("2.16",), null_tokenizer_adds=0)
_add(
    "0.19.2",
    "yarn_beta_slow",
    transformer_engine="2.18.0",
    pins=("2.17",),
    expert_tensor_split_has_own_buffers=True,
    streams_its_load=True,
)
_add("0.20.1", "moe_use_grouped_tensor", streams_its_load=False)
_add(
    "0.21.0",
    "mamba_replay_buffer_len",
    transformer_engine="2.21.0",
    pins=("2.18", "2.19", "2.20", "2.21"),  # only its wheel has been seen, which has no lock file
    resiliency="0.7.1",
    resiliency_torch="2.9",
    ungrouped_experts=("--no-moe-grouped-gemm",),
)

TRANSFORMER_ENGINES = ("2.8.0", "2.12.0", "2.14.0", "2.16.0", "2.18.0", "2.21.0", "2.22.0")  # that have been tried
_FEWEST_ARGUMENTS = 300  # of a dump that nobody has abridged; 0.14 prints over 500


def series(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]


def release_of(version: str) -> Release:
    """The listed release of the same series. A Megatron outside the list gets the nearest."""
    not_later = [release for release in RELEASES if series(release.newest) <= series(version)]
    return not_later[-1] if not_later else RELEASES[0]


def transformer_engine_for(version: str, pinned: str | None) -> str:
    """A branch may call itself by a release's number and still be far from it, so its lock file decides."""
    release = release_of(version)
    if pinned is None or (series(version) == series(release.newest) and series(pinned) in map(series, release.pins)):
        return release.transformer_engine
    wanted = series(pinned)
    # Of two that are as near, the later has all that the checkout may use.
    return min(
        reversed(TRANSFORMER_ENGINES),
        key=lambda engine: abs(100 * (series(engine)[0] - wanted[0]) + series(engine)[1] - wanted[1]),
    )


def tells_its_release(arguments: Mapping[str, str]) -> bool:
    return len(arguments) >= _FEWEST_ARGUMENTS or any(release.marker in arguments for release in RELEASES)


def release_of_dump(arguments: Mapping[str, str]) -> Release:
    """The newest whose marker is among a log's arguments."""
    release = next((release for release in reversed(RELEASES) if release.marker in arguments), RELEASES[0])
    if release.marker and len(arguments) < _FEWEST_ARGUMENTS:  # later markers may have been cut
        release = max(release, release_of("0.20"), key=RELEASES.index)
    return replace(release, streams_its_load=arguments.get("stream_ckpt_dequant") == "True")


def newer_than_known(megatron: str | None, transformer_engine: str | None) -> list[str]:
    """A warning for each version of a later series than any that has been tried. None is a version not known."""
    versions = [
        ("Megatron", megatron, RELEASES[-1].newest),
        ("Transformer Engine", transformer_engine, TRANSFORMER_ENGINES[-1]),
    ]
    return [
        f"{project} {found[0]} is newer than any that this reftrain knows, and is taken to behave as {newest} does."
        for project, version, newest in versions
        if (found := re.match(r"\d{1,9}\.\d{1,9}(\.\d{1,9})?", version or "")) and series(found[0]) > series(newest)
    ]
