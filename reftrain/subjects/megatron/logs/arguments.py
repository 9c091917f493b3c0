"""Megatron's arguments, as its log and TensorBoard file print them: what they mean, and the flags that gave them."""

import ast
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal

from reftrain.config import catalog
from reftrain.config.catalog import Tag
from reftrain.config.launch_files.command import Launch
from reftrain.record.expected import Timeline
from reftrain.subjects.megatron.releases.known import release_of_dump

UNDER_TEST: dict[str, Literal["gather", "resume"]] = {
    **dict.fromkeys(("fp8_param_gather", "fp8_param", "reuse_grad_buf_for_mxfp8_param_ag"), "gather"),
    **dict.fromkeys(("no_load_rng", "auto_detect_ckpt_format", "dist_ckpt_strictness"), "resume"),
    **dict.fromkeys(("finetune", "pretrained_checkpoint"), "resume"),
}
# Megatron keeps these among its arguments as it runs.
_RUNNING = re.compile(
    r"""(curr_)?iteration|(consumed|skipped)_\w+|num_floating_point_operations_so_far|do_(train|valid|test)
    |rank|master_(addr|port)""",
    re.VERBOSE,
)
# It works these out after it has printed its arguments, and before it writes them to TensorBoard.
_SET_LATER = {"train_iters", "padded_vocab_size", "lr_decay_iters", "model_type", "microbatch_group_size_per_vp_stage"}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_OFF = ("None", "False", "0", "0.0", "[]", "")
_DTYPES = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16", "torch.uint8": "fp8"}


def _table(pairs: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in pairs.split())


# Arguments that default to another's value.
_COPIES = _table(
    """start_weight_decay=weight_decay end_weight_decay=weight_decay encoder_num_layers=num_layers
    encoder_seq_length=seq_length expert_tensor_parallel_size=tensor_model_parallel_size
    moe_ffn_hidden_size=ffn_hidden_size eval_global_batch_size=global_batch_size
    eval_micro_batch_size=micro_batch_size tensor_parallel_num_weight_shards=tensor_model_parallel_size
    expert_tensor_parallel_num_weight_shards=expert_tensor_parallel_size"""
)

# Arguments that are on until this flag is given.
_TURNED_OFF_BY = _table(
    """add_bias_linear=disable-bias-linear add_position_embedding=no-position-embedding
    check_for_nan_in_loss_and_grad=no-check-for-nan-in-loss-and-grad
    ckpt_fully_parallel_save=no-ckpt-fully-parallel-save
    create_attention_mask_in_dataloader=no-create-attention-mask-in-dataloader
    enable_gloo_process_groups=disable-gloo-process-groups use_gloo_process_groups=disable-gloo-process-groups
    enable_one_logger=no-one-logger fp8_wgrad=no-fp8-wgrad gradient_accumulation_fusion=no-gradient-accumulation-fusion
    masked_softmax_fusion=no-masked-softmax-fusion mmap_bin_files=no-mmap-bin-files pad_vocab_size=no-pad-vocab-size
    perform_initialization=no-initialization muon_split_qkv=muon-no-split-qkv
    muon_concurrent_groups=muon-no-concurrent-groups use_layer_wise_param_layout=no-use-layer-wise-param-layout
    use_mamba_mem_eff_path=disable-mamba-mem-eff-path"""
)

# Most arguments are named as their flags are.
_RENAMED = _table(
    """fp8=fp8-format layernorm_epsilon=norm-epsilon deprecated_use_mcore_models=use-mcore-models
    nccl_ub=use-nccl-ub layernorm_zero_centered_gamma=apply-layernorm-1p wide_residual_num_streams=wide-residual
    fp4=fp4-format fp4_param=fp4-param-gather logit_dtype=output-logit-dtype
    overlap_p2p_comm_warmup_flush=overlap-p2p-communication-warmup-flush
    microbatch_group_size_per_vp_stage=microbatch-group-size-per-virtual-pipeline-stage"""
)


class Arguments(dict[str, str]):
    """By Megatron's names, with the values as Python prints them. None means that they do not say."""

    def count(self, name: str) -> int | None:
        value = self.get(name, "")
        return int(value) if value.isdecimal() and len(value) < 19 else None

    def number(self, name: str) -> float | None:
        try:
            return float(self.get(name, ""))
        except ValueError:
            return None

    def switch(self, name: str) -> bool | None:
        return {"True": True, "False": False}.get(self.get(name, ""))

    def text(self, name: str) -> str | None:
        value = self.get(name)
        return None if value == "None" else value

    def deciding(self) -> dict[str, str | None]:
        """With None for those that change neither losses nor memory."""
        settings: dict[str, str | None] = {}
        for name, value in self.items():
            not_yet_set = name in _SET_LATER and value == "None"
            incidental = (
                not_yet_set or catalog.has(_flag_of(name), Tag.MONITORING | Tag.FILES) or _RUNNING.fullmatch(name)
            )
            settings[name] = None if incidental else _ADDRESS.sub("", value).strip()
        return settings

    def timeline(self) -> Timeline | None:
        samples, batch = self.count("train_samples"), self.count("global_batch_size")
        last_step = self.count("train_iters") or (samples // batch if samples and batch else None)
        if not (last_step or self.count("exit_interval")):
            return None
        validates = self.count("eval_iters") and self.switch("do_valid") is not False
        return Timeline(
            last_step=last_step or 2**63,
            exit_interval=self.count("exit_interval"),
            evaluation_interval=self.count("eval_interval") if validates else None,
            closing_evaluations=sum(bool(self.switch(part)) for part in ("do_valid", "do_test")),
            saves=bool(self.text("save")),
            save_interval=self.count("save_interval"),
        )

    def as_launch(self) -> Launch:
        """The flags that would have printed these arguments."""
        given = dict(self)
        if self.count("train_samples"):
            given = {name: value for name, value in given.items() if name not in ("train_iters", "lr_decay_iters")}
        if not self.count("vocab_size") and self.count("padded_vocab_size"):
            given |= {"vocab_size": self["padded_vocab_size"], "tokenizer_type": "None"}
        # Flags are read by 0.14's rules, which are the reference trainer's. Its null tokenizer adds a token.
        if given.get("tokenizer_type") == "NullTokenizer" and not release_of_dump(self).null_tokenizer_adds:
            del given["tokenizer_type"]
        if self.text("hybrid_layer_pattern"):  # Megatron copies the older spelling here, and refuses to be given both
            given.pop("hybrid_override_pattern", None)
        for name in self:
            if _RUNNING.fullmatch(name) or name in ("padded_vocab_size", "model_type"):
                del given[name]
        return Launch(["--nproc-per-node", self.get("world_size", "unknown")], list(_flags(given)), [], arguments=self)

    def feature_settings(self) -> Iterator[str]:
        """The flags that tune the features which are on. `as_launch` leaves them out: only a trace can follow them."""
        given = {word.partition("=")[0].removeprefix("--") for word in _flags(self)}
        families = [
            family
            for features, settings in catalog.SETTINGS_OF_FEATURES.items()
            if given.intersection(features.split())
            for family in settings.split()
        ]
        for name, value in self.items():
            flag = _flag_of(name)
            is_setting = name not in _TURNED_OFF_BY and any(fnmatchcase(flag, family) for family in families)
            if is_setting and flag not in given and value not in ("None", "False", "[]"):
                yield from _words(flag, _values(value))


def _flag_of(argument: str) -> str:
    return _RENAMED.get(argument, argument.replace("_", "-"))


def _flags(arguments: Mapping[str, str]) -> Iterator[str]:
    """An argument that we have never heard of becomes a flag if it is on, and is then refused like any other."""
    for name, value in arguments.items():
        flag = _flag_of(name)
        values = [value] if flag in catalog.PYTHON_LISTS else _values(value)
        default = arguments.get(_COPIES[name]) if name in _COPIES else catalog.row_of(flag).default
        is_default = value in _OFF if default is None else value == "None" or values == [default]
        if name in _TURNED_OFF_BY:
            yield from [f"--{_TURNED_OFF_BY[name]}"] if value == "False" else []
        elif not (is_default or catalog.has(flag, Tag.IMPLIED | Tag.TUNING | Tag.OTHER_MODELS)):
            yield from _words(flag, values)


def _words(flag: str, values: list[str]) -> list[str]:
    return [f"--{flag}"] if values == ["True"] else [f"--{flag}={values[0]}", *values[1:]]


def _values(printed: str) -> list[str]:
    if printed.startswith("["):
        try:
            return [str(value) for value in ast.literal_eval(printed)] or [printed]
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            pass  # such as a list of enums
    return [_DTYPES.get(printed, printed.removeprefix("AttnBackend."))]
