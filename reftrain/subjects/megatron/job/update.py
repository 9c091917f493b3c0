"""The update that a job's flags ask for: the schedules, clipping and AdamW. Nothing of it is taken from Megatron."""

import re
from dataclasses import replace

from reftrain.config.flags import Flags
from reftrain.config.resolve import require
from reftrain.config.spec import OptimizerSpec, ScheduleSpec
from reftrain.subjects.megatron.job.job import Job
from reftrain.subjects.megatron.job.update_spec import Update
from reftrain.subjects.megatron.releases.known import release_of

# Any flag like these may change the update, a fork's own too. Only those that are read below are followed.
_MAY_CHANGE_IT = re.compile(
    r"""(^|-)(lr|wd|decay|adam|clip|rampup|fsdp2?)(-|$)|^optimizer-|^use-mup$|^yaml-cfg$
    |batch-size-(schedule|if-needed)|detach-heads|wide-residual|skip-threshold|iterations-to-skip""",
    re.VERBOSE,
)
_DECAYS_QK_NORMS = ("apply-wd-to-qk-layernorm", "no-weight-decay-cond-type")
_FOLLOWED = re.compile(
    r"""(decoupled-)?(min-)?lr|lr-(warmup|decay|wsd-decay)-(iters|samples)|lr-warmup-(fraction|init)
    |lr-(wsd-)?decay-style|(start-|end-)?weight-decay|weight-decay-incr-style|adam-(beta[12]|eps)|clip-grad|"""
    + "|".join(_DECAYS_QK_NORMS),
    re.VERBOSE,
)
_KNOWN_VALUES = {
    "optimizer": ("adam",),
    "lr-decay-style": ("constant", "linear", "cosine", "inverse-square-root", "WSD"),
    "lr-wsd-decay-style": ("exponential", "linear", "cosine", "minus_sqrt"),
    "weight-decay-incr-style": ("constant", "linear", "cosine"),
    # State in fp16 or FP8 is stored with a scale of each shard's own.
    **dict.fromkeys(("main-params-dtype", "exp-avg-dtype", "exp-avg-sq-dtype"), ("fp32", "bf16")),
}


def _refuse_unfollowed(flags: Flags) -> None:
    for name in flags.names():
        require(not _MAY_CHANGE_IT.search(name) or _FOLLOWED.fullmatch(name), f"--{name}")
    for name, known in _KNOWN_VALUES.items():
        require(flags.get(name, known[0]) in known, f"--{name} {flags.get(name)}")
    require(
        flags.has("lr") and (flags.has("train-iters") or flags.has("train-samples")), "a schedule that no flag gives"
    )


def update_of(job: Job) -> Update:
    """An InputError names what cannot be followed."""
    flags = job.flags
    _refuse_unfollowed(flags)
    batch = flags.get("global-batch-size") or flags.need("micro-batch-size") * job.replicas
    unit, samples_in_unit = ("iters", batch) if flags.has("train-iters") else ("samples", 1)

    def samples(name: str) -> int:
        return int(flags.get(f"{name}-{unit}", 0) * samples_in_unit)

    length = samples("lr-decay") or samples("train")
    warmup = flags.get("lr-warmup-fraction", 0) * length or samples("lr-warmup")
    style, least = flags.value("lr-decay-style"), flags.get("min-lr", 0.0)
    rate = ScheduleSpec(flags.get("lr"), least, flags.get("lr-warmup-init", 0.0), warmup, length, style)
    decoupled = rate
    if flags.has("decoupled-lr"):
        decoupled = replace(rate, lr=flags.get("decoupled-lr"), min_lr=flags.get("decoupled-min-lr", least))
    last_decay = samples("lr-wsd-decay"), flags.get("lr-wsd-decay-style", "exponential")
    decay = flags.value("weight-decay")
    first, last = flags.get("start-weight-decay", decay), flags.get("end-weight-decay", decay)
    beta1, beta2, eps, clip = map(flags.value, ("adam-beta1", "adam-beta2", "adam-eps", "clip-grad"))
    spares_embeddings = release_of(job.megatron.version).own_init_spares_embeddings
    return Update(
        global_batch=batch,
        optimizer=OptimizerSpec(beta1, beta2, eps, decay, clip),
        rate=rate,
        decoupled_rate=decoupled,
        last_decay=last_decay if style == "WSD" else None,
        weight_decay=ScheduleSpec(first, last, 0.0, 0, samples("train"), flags.value("weight-decay-incr-style")),
        decays_qk_norms=any(map(flags.has, _DECAYS_QK_NORMS)),
        decays_embeddings=not (spares_embeddings and flags.has("embedding-init-method-std")),
    )
