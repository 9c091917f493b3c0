"""What differs between Megatron's releases."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from packaging.version import Version


@dataclass(frozen=True)
class Release:
    newest: str  # patch release
    transformer_engine: str  # the one that it is tested with
    resiliency: str | None = None  # the nvidia-resiliency-ext that its --async-save needs
    # The flags for a checkpoint that loads with gather flipped. The default format is a dump of the run's own buffers.
    portable_checkpoints: tuple[str, ...] = ("--dist-ckpt-optim-fully-reshardable",)


RELEASES = (
    Release("0.14.0", "2.8.0", portable_checkpoints=()),
    Release("0.15.3", "2.8.0"),
    Release("0.16.1", "2.12.0"),
    Release("0.17.1", "2.12.0", resiliency="0.6.0"),
    Release("0.18.2", "2.12.0", resiliency="0.6.0"),  # with 2.18 it cannot save MXFP8 experts
    Release("0.19.2", "2.18.0", resiliency="0.6.0"),
    Release("0.20.1", "2.18.0", resiliency="0.6.0"),
    Release("0.21.0", "2.21.0", resiliency="0.7.1"),
)
# Earlier wheels hold megatron.core alone, without the training loop.
FIRST_WHEEL_THAT_TRAINS = (0, 17)


def series(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]


def release_of(version: str) -> Release:
    """The listed release of the same series. A Megatron outside the list gets the nearest."""
    not_later = [release for release in RELEASES if series(release.newest) <= series(version)]
    return not_later[-1] if not_later else RELEASES[0]


@dataclass(frozen=True)
class Traits:
    """What the memory formulas need to know of a release."""

    name: str
    null_tokenizer_adds: int  # tokens, to --vocab-size
    grouped_experts_take_bias: bool
    router_has_bias: bool  # unless --disable-bias-linear
    expert_tensor_split_has_own_buffers: bool
    reuse_holds_plain_weights_twice: bool  # it allocates the parameter buffer, but leaves the weights outside it
    stores_optimizer_by_parameter: bool  # and not flat, so a load joins fc1's halves for the optimizer too
    update_drops_blockwise_columns: bool  # until the next backward pass
    streams_its_load: bool  # it quantizes each weight as it reads it, and so makes no dequantized copy


def _traits(minor: int) -> Traits:
    return Traits(
        f"0.{minor}",
        null_tokenizer_adds=int(minor <= 17),
        grouped_experts_take_bias=minor >= 15,
        router_has_bias=minor >= 15,
        expert_tensor_split_has_own_buffers=minor >= 19,
        reuse_holds_plain_weights_twice=minor <= 16,
        stores_optimizer_by_parameter=minor <= 14,
        update_drops_blockwise_columns=minor <= 15,
        streams_its_load=minor == 19,
    )


TRAITS = {traits.name: traits for traits in map(_traits, range(14, 22))}


def traits_of_version(version: str) -> Traits:
    return TRAITS[".".join(map(str, series(release_of(version).newest)))]


# A log does not name its release, but each release has arguments that the one before it lacks.
_NEW_IN = {
    "0.21": "mamba_replay_buffer_len",
    "0.20": "moe_use_grouped_tensor",
    "0.19": "yarn_beta_slow",
    "0.18": "start_eval_at_iter",
    "0.17": "async_ckpt_cpu_priority",
    "0.16": "log_memory_interval",
    "0.15": "dist_ckpt_optim_fully_reshardable",
}
_FEWEST_ARGUMENTS = 300  # of a dump that nobody has abridged; 0.14 prints over 500


def tells_its_release(arguments: Mapping[str, str]) -> bool:
    return len(arguments) >= _FEWEST_ARGUMENTS or any(argument in arguments for argument in _NEW_IN.values())


def traits_of(arguments: Mapping[str, str]) -> Traits:
    name = next((name for name, argument in _NEW_IN.items() if argument in arguments), "0.14")
    if name != "0.14" and len(arguments) < _FEWEST_ARGUMENTS:
        name = max(name, "0.20")
    return replace(TRAITS[name], streams_its_load=arguments.get("stream_ckpt_dequant") == "True")


def counts_first_loss_twice(arguments: Mapping[str, str]) -> bool:
    """From 0.16 on, the first step's log line does not reset the running mean."""
    return "log_memory_interval" in arguments
