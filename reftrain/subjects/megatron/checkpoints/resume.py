"""Resuming from a `torch_dist` checkpoint: its counters and its settings. Needs neither Megatron nor torch."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args, get_type_hints

from reftrain.config.spec import ScheduleSpec, Spec
from reftrain.errors import InputError
from reftrain.files import read_json_object
from reftrain.subjects.megatron.checkpoints.tensors import Arguments, Tensors
from reftrain.trainer.checkpoint.archive import Extent, Inert, open_archive, reading
from reftrain.trainer.checkpoint.folders import RELEASE
from reftrain.trainer.checkpoint.index import Index, read_index
from reftrain.trainer.checkpoint.resume import (
    Progress,
    Resume,
    apply_flags,
    attention_sizes,
    differences,
    takes_optimizer,
)

_BACKEND = "metadata.json"
# The optimizer's formats that hold one tensor for each parameter. The others are dumps of a run's own buffers.
_BY_PARAMETER = {"fully_sharded_model_space", "fully_reshardable"}
_ONLY_WEIGHTS = "Only --no-load-optim works: it takes the weights and the data position, and starts Adam afresh"
# These change what the weights mean and leave their shapes alone.
_ARCHITECTURE = {
    "swiglu": True,
    "normalization": "RMSNorm",
    "position-embedding-type": "rope",
    "softmax-type": "vanilla",
}
_MUST_BE_OFF = """
    apply-layernorm-1p layernorm-zero-centered-gamma apply-residual-connection-post-layernorm rotary-interleaved
    rotary-seq-len-interpolation-factor use-rope-scaling no-rope-freq qk-l2-norm multi-latent-attention window-size
    quick-geglu glu-linear-offset activation-func-clamp-value moe-mlp-glu-interleave-size moe-apply-probs-on-input
    use-mup
"""


def is_megatrons(folder: Path) -> bool:
    return any(folder.glob("mp_rank_*")) or any(os.path.exists(folder / name) for name in (_BACKEND, "common.pt"))


def plan_resume(spec: Spec, folder: Path) -> Resume:
    """Check that the checkpoint fits this run, and find where each of our tensors lies in it."""
    _check_backend(folder)
    index = read_index(folder)
    extent = _common_extent(folder, index)
    # Everything that is not a tensor. 0.20 stores it as a list of one.
    with open_archive(extent, "the arguments and counters") as archive:
        common = dict(archive.value[0] if isinstance(archive.value, list) else archive.value)
        steps = {archive.number(step) for step in _found(common.get("optimizer"), "step", "common_step")}
    with reading(extent.path):
        arguments: Arguments = dict(common["args"].state) if isinstance(common.get("args"), Inert) else {}
        if not (arguments or spec.checkpoint.finetune or folder.name == RELEASE):
            raise InputError(f"{folder} holds no arguments, and so no data position: only --finetune works")
        notes = _check_settings(spec, folder, arguments)
        tensors = Tensors(spec, folder, index, arguments)
        progress = Progress(
            iteration=_count(common, "iteration") if arguments and folder.name != RELEASE else 0,
            consumed_samples=_count(arguments, "consumed_train_samples"),
            consumed_validation_samples=_count(arguments, "consumed_valid_samples"),
        )
        saved = Resume(folder, progress, spec.schedule, False, notes + tensors.notes, tensors.weights())
        if takes_optimizer(spec, folder):
            _check_optimizer(folder, common, arguments, steps)
            scheduler = common["opt_param_scheduler"]
            scheduled = _count(scheduler, "num_steps")
            saved = replace(
                saved,
                progress=replace(progress, optimizer_steps=int(max(steps)), scheduled_samples=scheduled),
                schedule=_schedule(spec, folder, scheduler),
                moments=True,
                chunks={**saved.chunks, **tensors.optimizer(_ONLY_WEIGHTS)},
            )
        return apply_flags(spec, saved, _saved_sample_order(arguments))


def _check_backend(folder: Path) -> None:
    backend = "torch" if any(folder.glob("mp_rank_*")) else read_json_object(folder / _BACKEND).get("sharded_backend")
    if backend != "torch_dist":
        raise InputError(
            f"{folder} was saved with --ckpt-format {backend}, and only torch_dist can be read. "
            "Megatron converts it with --ckpt-convert-format torch_dist"
        )


def _common_extent(folder: Path, index: Index) -> Extent:
    if inside := index.objects.get("common_state/shard_0_1"):
        return inside
    with reading(path := folder / "common.pt"):
        return Extent(path, 0, path.stat().st_size)


def _count(values: dict[str, Any], name: str) -> int:
    if type(count := values.get(name, 0)) is not int or count < 0:
        raise ValueError(f"{name} is {count!r}, not a count")
    return count


def _found(state: Any, *names: str) -> Iterator[Any]:
    """The values of these keys at any depth. Dense and expert parameters may each have an optimizer."""
    for key, value in state.items() if isinstance(state, dict) else enumerate(state if isinstance(state, list) else []):
        if key in names and value is not None:
            yield value
        else:
            yield from _found(value, *names)


def _check_optimizer(folder: Path, common: dict[str, Any], arguments: Arguments, steps: set[float]) -> None:
    formats = set(_found(common.get("optimizer"), "param_state_sharding_type"))
    # That class keeps its weights transposed. It turns them back for a checkpoint, but not its flat moments.
    transposed = arguments.get("moe_grouped_gemm") and (
        arguments.get("moe_use_legacy_grouped_gemm") or arguments.get("transformer_impl") == "local"
    )
    if unreadable := formats - _BY_PARAMETER:
        problem = f"keeps its optimizer as {unreadable.pop()}, a dump of that run's own buffers"
        cure = ". For the optimizer too, save with --dist-ckpt-optim-fully-reshardable (0.14: a fully parallel save)"
        raise InputError(f"{folder} {problem}. {_ONLY_WEIGHTS}{cure}")
    if (kind := arguments.get("optimizer", "adam")) != "adam":
        raise InputError(f"{folder} holds the state of --optimizer {kind}. {_ONLY_WEIGHTS}")
    if transposed and "fully_sharded_model_space" in formats:
        raise InputError(f"{folder} holds the legacy GroupedMLP's transposed optimizer state. {_ONLY_WEIGHTS}")
    if not steps or "opt_param_scheduler" not in common:
        raise InputError(f"{folder} holds no optimizer state. {_ONLY_WEIGHTS}")


def _schedule(spec: Spec, folder: Path, scheduler: dict[str, Any]) -> ScheduleSpec:
    style = scheduler["lr_decay_style"]
    if spec.checkpoint.schedule_from != "flags" and style not in get_args(get_type_hints(ScheduleSpec)["style"]):
        raise InputError(
            f"{folder} has --lr-decay-style {style}, which is not supported: give --override-opt-param-scheduler"
        )
    return ScheduleSpec(
        lr=scheduler["max_lr"],
        min_lr=scheduler["min_lr"],
        warmup_init=spec.schedule.warmup_init,  # Megatron, too, takes this one from the flags
        warmup_samples=scheduler["lr_warmup_steps"],
        decay_samples=scheduler["lr_decay_steps"],
        style=style,
    )


def _by_flag(arguments: Arguments) -> Arguments:
    """With the values that Megatron's model took, where those are not the arguments' own."""
    saved = {name.replace("_", "-"): value for name, value in arguments.items()}
    if saved.get("group-query-attention") is False:
        saved["num-query-groups"] = saved["num-attention-heads"]
    if "layernorm-epsilon" in saved:
        saved["norm-epsilon"] = saved["layernorm-epsilon"]
    if "moe-router-group-topk" in saved and not saved["moe-router-group-topk"]:
        saved |= {"moe-router-num-groups": 1, "moe-router-group-topk": 1}
    if saved.get("moe-router-score-function") != "softmax":
        saved.pop("moe-router-pre-softmax", None)
    return saved


def _differences(saved: Arguments, wanted: Arguments) -> list[str]:
    both = [name for name in wanted if saved.get(name) is not None]
    return differences({name: saved[name] for name in both}, {name: wanted[name] for name in both})


def _check_settings(spec: Spec, folder: Path, arguments: Arguments) -> list[str]:
    """Refuse another model. Returns notes on settings that a run may mean to change, such as RoPE's base."""
    model, moe, optimizer, saved = spec.model, spec.model.moe, spec.optimizer, _by_flag(arguments)
    fixed = {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        **attention_sizes(model),
        "num-experts": moe.experts if moe else 0,
        "untie-embeddings-and-output-weights": True,
        **_ARCHITECTURE,
    }
    different = _differences(saved, fixed)
    different += [
        f"{name} is {saved[name]} there, and not supported" for name in _MUST_BE_OFF.split() if saved.get(name)
    ]
    if different:
        raise InputError(f"{folder} is another model's checkpoint: --{different[0]}")

    free: Arguments = {"norm-epsilon": model.norm_eps, "rotary-base": model.rope_base}
    if int(model.head_dim * saved.get("rotary-percent", 1)) != model.rope_dim:
        free["rotary-percent"] = model.rope_dim / model.head_dim
    if moe:
        free |= {
            "moe-router-topk": moe.topk,
            "moe-router-score-function": moe.score,
            "moe-router-pre-softmax": moe.pre_softmax,
            "moe-router-num-groups": moe.groups,
            "moe-router-group-topk": moe.group_topk,
            "moe-router-topk-scaling-factor": moe.scaling,
        }
    if takes_optimizer(spec, folder):
        free |= {"adam-beta1": optimizer.beta1, "adam-beta2": optimizer.beta2, "adam-eps": optimizer.eps}
    return [f"following the flags, not the checkpoint: --{text}" for text in _differences(saved, free)]


def _saved_sample_order(arguments: Arguments) -> dict[str, Any]:
    """As much of `resume.sample_order` as the arguments tell."""
    order = {name.replace("_", "-"): arguments[name] for name in ("seed", "seq_length") if name in arguments}
    if iterations := arguments.get("train_iters"):
        order["train-samples"] = arguments.get("train_samples") or iterations * arguments["global_batch_size"]
    if arguments.get("mock_data"):
        order["data-path"] = "Megatron's mock data"
    elif paths := arguments.get("data_path"):
        order["data-path"] = " ".join(Path(word).name for word in paths)
    if shares := [float(share) for share in re.findall(r"\d+\.?\d*|\.\d+", arguments.get("split") or "")]:
        order["split"] = ",".join(f"{share / sum(shares):g}" for share in [*shares, 0, 0][:3])
    return order
