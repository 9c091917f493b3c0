"""Megatron's arguments, as its log and TensorBoard file print them: what they mean, and the flags that gave them."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Literal

from reftrain.config import catalog
from reftrain.config.launch_files.command import Launch
from reftrain.record.expected import Timeline
from reftrain.subjects.megatron.releases.argument_defaults import (
    COPIES,
    DEFAULTS,
    OFF,
    PASSED_OVER,
    RENAMED,
    TURNED_OFF_BY,
)
from reftrain.subjects.megatron.releases.known import release_of_dump

UNDER_TEST: dict[str, Literal["gather", "resume"]] = {
    **dict.fromkeys(("fp8_param_gather", "fp8_param", "reuse_grad_buf_for_mxfp8_param_ag"), "gather"),
    **dict.fromkeys(("no_load_rng", "auto_detect_ckpt_format", "dist_ckpt_strictness"), "resume"),
    **dict.fromkeys(("finetune", "pretrained_checkpoint"), "resume"),
}
# Where files go, what is logged, and when the run stops.
_INCIDENTAL = re.compile(
    r"""load|save|save_(retain_)?interval|ckpt_step|data_cache_path|memory_snapshot_path|config_logger_dir|yaml_cfg
    |(log|tensorboard|wandb|one_logger|app_tag|timing_log|otel|exit|flight_recorder)_\w+|logging_level
    |(local_)?rank|master_(addr|port)|distributed_timeout_\w+|non_persistent_\w+_dir""",
    re.VERBOSE,
)
# Megatron keeps these among its arguments as it runs.
_RUNNING = re.compile(
    r"(curr_)?iteration|(consumed|skipped)_\w+|num_floating_point_operations_so_far|do_(train|valid|test)"
)
# It works these out after it has printed its arguments, and before it writes them to TensorBoard.
_SET_LATER = {"train_iters", "padded_vocab_size", "lr_decay_iters", "model_type", "microbatch_group_size_per_vp_stage"}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_DTYPES = {"torch.float16": "fp16", "torch.bfloat16": "bf16", "torch.uint8": "fp8"}


class Arguments(dict[str, str]):
    """By Megatron's names, with the values as Python prints them. None means that they do not say."""

    def count(self, name: str) -> int | None:
        value = self.get(name, "")
        return int(value) if value.isdecimal() and len(value) < 19 else None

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
            incidental = not_yet_set or _INCIDENTAL.fullmatch(name) or _RUNNING.fullmatch(name)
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
        for name in self:
            if _RUNNING.fullmatch(name) or name in ("padded_vocab_size", "model_type"):
                del given[name]
        return Launch(["--nproc-per-node", self.get("world_size", "unknown")], list(_flags(given)), [], arguments=self)


def _flags(arguments: Mapping[str, str]) -> Iterator[str]:
    """An argument that we have never heard of becomes a flag if it is on, and is then refused like any other."""
    for name, value in arguments.items():
        flag = RENAMED.get(name, name.replace("_", "-"))
        default = arguments.get(COPIES[name]) if name in COPIES else DEFAULTS.get(name)
        if name in TURNED_OFF_BY:
            yield from [f"--{TURNED_OFF_BY[name]}"] if value == "False" else []
        elif value in ("None", default) or (default is None and value in OFF) or PASSED_OVER.fullmatch(name):
            continue
        elif value == "True":
            yield f"--{flag}"
        else:
            first, *more = [value] if flag in catalog.PYTHON_LISTS else _values(value)
            yield from (f"--{flag}={first}", *more)


def _values(printed: str) -> list[str]:
    if printed.startswith("["):
        try:
            return [str(value) for value in ast.literal_eval(printed)] or [printed]
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            pass  # such as a list of enums
    return [_DTYPES.get(printed, printed)]
