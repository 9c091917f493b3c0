"""From a launch to the job of each traced stage, and what the user must give first."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from reftrain.config import catalog, unknown
from reftrain.config.catalog import Tag
from reftrain.config.flags import HIDDEN, Flags, group, left_out, removed, without
from reftrain.config.launch_files.command import Launch
from reftrain.config.resolve import vocabulary
from reftrain.errors import InputError
from reftrain.subjects.megatron.fit.replaced import nearest_form, unbounded
from reftrain.subjects.megatron.fit.traces import ALLOCATOR_VARIABLES, CHECKPOINTS, STEPS, Trace, TracerSettings
from reftrain.subjects.megatron.job.job import Job
from reftrain.subjects.megatron.job.launch import is_fine_tuning
from reftrain.subjects.megatron.logs.arguments import Arguments
from reftrain.subjects.megatron.releases.bugs import warnings_for
from reftrain.subjects.megatron.releases.known import release_of
from reftrain.subjects.megatron.releases.sources import Source

_SIZES = tuple(f"{kind}-parallel-size" for kind in ("tensor-model", "pipeline-model", "context", "expert-model"))
_VIRTUAL = ("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank")
_GROUP = "microbatch-group-size-per-virtual-pipeline-stage"
_SCHEDULE = "step-batch-size-schedule"  # its largest batch is traced
_BATCHES = (_SCHEDULE, "eval-micro-batch-size")
_EVALUATION = ("split", "eval-iters", "full-validation", "eval-micro-batch-size", "eval-global-batch-size")
_REQUIRED = ("num-layers", "hidden-size", "num-attention-heads", "seq-length", "micro-batch-size")
_GPT2_VOCABULARY = 50_257
_OURS = f"""--mock-data --split 100,0,0 --tokenizer-type NullTokenizer --num-workers 0 --lr 1e-4
    --train-iters {2 * STEPS} --save-interval {STEPS} --eval-iters 0 --eval-interval 1000 --save {CHECKPOINTS}"""
_NO_BYTES = Tag.MONITORING | Tag.FILES | Tag.HOST | Tag.DATA | Tag.VALUES | Tag.BATCH


@dataclass(frozen=True, kw_only=True)
class TracedJob(Job):
    """The user's job, with our data and schedule, and without what the emulator cannot run."""

    given: Flags  # as the user gave them
    notes: list[str]
    missing: dict[str, str]  # flags that only the user can give, and why. Until then, the job can only be parsed
    cautions: list[str]  # ways in which this may not be the job that the user means
    unbounded: list[str]  # ways in which the real job may need more than the trace, by any amount

    @property
    def environment(self) -> dict[str, str]:
        environment = {"CUDA_DEVICE_MAX_CONNECTIONS": os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "1")}
        for name in ALLOCATOR_VARIABLES:
            if unknown.as_shell_sees(self.launch.exported.get(name, "")) is None:
                environment[name] = f"{name}:unknown"  # no such option can be replayed
        return environment | super().environment

    def known_bugs(self, version: str) -> list[str]:
        return warnings_for(self.given, version, gathered=self.recipe if self.gathers else None, ranks=self.ranks)

    @property
    def is_from_a_log(self) -> bool:
        """Its launch no longer says so, since it has been given a program."""
        return bool(self.launch.arguments)

    @property
    def loads(self) -> bool:
        return self.given.has("load") or self.given.has("pretrained-checkpoint")

    @property
    def fine_tunes(self) -> bool:
        return is_fine_tuning(self.given)

    @property
    def start(self) -> str:
        """What a run that loads is called."""
        return "fine-tune" if self.fine_tunes else "resume"

    def what_to_give(self) -> str:
        names = {HIDDEN: f"any further flags, and then --without {HIDDEN}"}
        lines = [f"  {names.get(name, f'--{name}')}: {why}" for name, why in self.missing.items()]
        if any(re.match(r"\$\d", why) for why in self.missing.values()):
            lines.append("The script's own arguments ($1, $2 and so on) go right after its name, before any flag.")
        return "\n".join(["give these on the command line, after the launch file:", *lines])

    def as_stock_model(self, why: str) -> Self:
        return self.with_stock_entry().doubted(f"{why}, so the traced model is pretrain_gpt.py's")

    def doubted(self, why: str) -> Self:
        return replace(self, unbounded=[*self.unbounded, why])

    def without(self, names: Sequence[str]) -> Self:
        missing = {name: why for name, why in self.missing.items() if name not in names}
        return replace(self.with_flags(without(*names)), missing=missing)

    def advised_by(self, refusal: str) -> list[str]:
        """Some of Megatron's refusals name another value for one of the job's flags."""
        advice = re.search(r"\bUse --([\w-]+) (?!instead)(\w+)[,.]", refusal)
        return [f"--{advice[1]}", advice[2]] if advice and self.given.has(advice[1]) else []

    @property
    def has_other_mixers(self) -> bool:
        """Than softmax attention."""
        return bool(self.given.hybrid_pattern) or self.given.has("experimental-attention-variant")

    @property
    def _in_a_round(self) -> int | None:
        """The microbatches that an interleaved pipeline takes through all virtual stages before the next ones."""
        is_interleaved = any(map(self.given.has, (*_VIRTUAL, "pipeline-model-parallel-layout")))
        is_interleaved |= self.given.hybrid_pattern.count("|") >= self.stages > 1
        return int(self.given.get(_GROUP, self.stages)) if is_interleaved else None

    @property
    def _whole_batch(self) -> int:
        scheduled = re.findall(r":(\d{1,9})", " ".join(self.given.get(_SCHEDULE, [])))
        least = self.replicas * self.given.get("micro-batch-size")
        return max(map(int, scheduled)) if scheduled else int(self.given.get("global-batch-size", least))

    def _batch(self, stage: int) -> tuple[int, int]:
        """The traced batch, and the microbatches that it lacks. Once all are in flight, more add no tensors."""
        batch, samples = self._whole_batch, self.replicas * self.given.get("micro-batch-size")
        if in_a_round := self._in_a_round:
            # The warm-up and then one whole round of the virtual stages, which may differ in size.
            enough = in_a_round * (2 if 2 * (self.stages - 1 - stage) < in_a_round else 3)
            enough += batch // samples % in_a_round  # Megatron refuses some lengths of the last round
        else:
            enough = self.stages - stage + 1
        if batch % samples or self.given.has("defer-embedding-wgrad-compute"):
            return batch, 0
        return min(batch, enough * samples), max(0, batch // samples - enough)

    def _evaluation(self) -> tuple[list[str], int]:
        """Its flags, and the batch to which the rank cuts it. A microbatch leaves little to the next one."""
        certain = [name for name in _EVALUATION if name not in self.given.doubts()]
        known = Flags([word for name in certain for word in self.given.words_of(name)], [])
        shares = re.findall(r"[\d.]+", known.get("split", "1,1"))
        has_data = any(share.strip("0.") for share in shares[1:])
        if not (has_data and (known.value("eval-iters") or known.has("full-validation"))):
            return [], 0
        words = f"--split 90,10,0 --eval-iters 1 --eval-interval {STEPS}".split()
        microbatch = known.get("eval-micro-batch-size", self.given.get("micro-batch-size"))
        batch = known.get("eval-global-batch-size", self._whole_batch)
        if known.has("eval-micro-batch-size") or known.has("eval-global-batch-size"):  # older releases lack both
            words += ["--eval-micro-batch-size", str(microbatch), "--eval-global-batch-size", str(batch)]
        return words, min(batch, (self._in_a_round or 2) * microbatch * self.replicas)

    def parsing(self) -> Trace:
        """It stops when Megatron's parser has seen the flags."""
        lacking = [f"--{name}" for name in self.missing if name not in ("ranks", HIDDEN)]
        settings = TracerSettings(0, 0, self.ranks, until="parse", flags_without_values=lacking)
        return Trace("Megatron's import and its checks", str(self.entry), self.words, settings, self.environment)

    def trace(self, title: str, stage: int, *, gathers: bool, saver: Trace | None = None, **settings: Any) -> Trace:
        batch, lacking = self._batch(stage)
        settings |= {"microbatches_left_out": lacking, "in_a_round": self._in_a_round or 1}
        evaluation, settings["evaluation_batch"] = self._evaluation()
        job = self.with_flags(["--global-batch-size", str(batch)], evaluation).with_gather(gathers)
        if saver:
            loading = ["--load", CHECKPOINTS, *(["--finetune"] if self.fine_tunes else [])]
            # The job is taken to resume its own checkpoint, so one that saves no optimizer loads none.
            job = job.with_flags(loading, ["--no-load-optim"] if self.given.has("no-save-optim") else [])
        stride = self.ranks // self.stages
        if self.given.has("use-tp-pp-dp-mapping"):
            stride = self.size("tensor-model") * self.size("context")
        place = TracerSettings(stage, stage * stride, self.ranks, **settings)
        return Trace(title, str(self.entry), job.words, place, self.environment, saver=saver)


def read_job(launch: Launch, arguments: Sequence[str], megatron: Source) -> TracedJob:
    launch = replace(launch, flags=[*launch.flags, *Arguments(launch.arguments).feature_settings()])
    job = Job(megatron, launch).with_flags(arguments, without(HIDDEN))
    typed = job.flags
    if sharded := typed.tagged(Tag.FSDP):
        raise InputError(f"--{sharded[0]}: FSDP cannot be traced. Without its flags, the answer is for another job")
    if typed.has("skip-train"):
        raise InputError("--skip-train: only training can be traced. Without the flag, the answer is for another job")
    doubts = {name: why for name, why in typed.doubts().items() if name in _BATCHES or not _is_ignored(name)}
    missing = doubts | {name: "it is not given" for name in _REQUIRED if not typed.has(name)}
    if any(map(typed.has, catalog.HYBRID_PATTERNS)) and "num-layers" not in doubts:  # the pattern counts them
        missing.pop("num-layers", None)
    hidden = next((flag.doubt for flag in group(launch.flags, catalog.KINDS) if flag.name == HIDDEN), None)
    if hidden and HIDDEN not in removed(arguments):
        missing[HIDDEN] = hidden
    job = job.with_flags(without(*doubts))
    given = job.flags

    notes = left_out(arguments) + [note for note in launch.notes if not (given.has("ranks") and "--ranks" in note)]
    replacements, caveats = nearest_form(given)
    notes += caveats
    ours = _OURS.split()
    if not given.has("max-position-embeddings") and given.has("seq-length"):
        ours += ["--max-position-embeddings", str(given.get("seq-length"))]
        notes.append("--max-position-embeddings is not given, so it is taken to be --seq-length.")
    try:
        ours += ["--vocab-size", str(_null_tokenizers_size(given, megatron, notes))]
    except InputError as error:
        missing.setdefault("vocab-size", str(error))
    try:
        ranks = _checked_ranks(job, are_sizes_known=not doubts.keys() & {*_SIZES})
    except InputError as error:
        ranks = 1
        missing["ranks"] = str(error).removeprefix("give --ranks: ")

    job = job.with_flags(without(*filter(_is_ignored, given.names())), replacements, ours, ["--ranks", str(ranks)])
    traced = TracedJob(
        megatron,
        launch,
        job.overrides,
        given=given,
        notes=notes,
        missing=missing,
        cautions=[],
        unbounded=unbounded(given),
    )
    if launch.is_from_a_log:
        return traced.with_stock_entry()
    if given.has("use-checkpoint-args"):
        traced = traced.doubted("--use-checkpoint-args takes the model's sizes from a checkpoint, which is not read")
    try:
        _ = traced.entry
    except InputError:
        name = Path(unknown.known_part(launch.entry)).name
        return replace(traced.as_stock_model(f"{name} is not at hand"), cautions=_flags_it_may_set(name, given))
    return traced


def _is_ignored(name: str) -> bool:
    return catalog.has(name, _NO_BYTES) and not catalog.has(name, Tag.ALLOCATES)


def _flags_it_may_set(program: str, given: Flags) -> list[str]:
    """Frameworks that wrap Megatron often turn these on in their own code, and they change every figure."""
    absent = [] if given.has("bf16") or given.has("fp16") else ["--bf16"]
    absent += [] if given.has("use-distributed-optimizer") else ["--use-distributed-optimizer"]
    listed = " or ".join(absent)
    return [f"Nothing here gives {listed}. If {program} sets that in its own code, give it too."] if absent else []


def _null_tokenizers_size(flags: Flags, megatron: Source, notes: list[str]) -> int:
    """The --vocab-size with which the null tokenizer has as many tokens as the job's own."""
    added = release_of(megatron.version).null_tokenizer_adds
    if flags.has("padded-vocab-size") and not flags.has("vocab-size"):
        return int(flags.get("padded-vocab-size")) - added
    doubts = flags.doubts()
    kind = None if "tokenizer-type" in doubts else flags.get("tokenizer-type", "GPT2BPETokenizer")
    if flags.has("vocab-size"):
        return int(flags.get("vocab-size")) - (0 if kind == "NullTokenizer" else added)
    if kind == "GPT2BPETokenizer" and flags.has("vocab-file"):
        if "vocab-file" in doubts or not os.path.isfile(flags.get("vocab-file")):
            notes.append(f"--vocab-file is not at hand, so it is taken to hold GPT-2's {_GPT2_VOCABULARY:,} tokens.")
            return _GPT2_VOCABULARY - added
        return vocabulary(Flags(["--tokenizer-type", kind, "--vocab-file", flags.get("vocab-file")], [])) - added
    if kind == "HuggingFaceTokenizer" and "tokenizer-model" not in doubts:
        try:
            return vocabulary(flags) - added
        except InputError:
            pass  # the cause is a path or a network, and a number is the shorter cure
    raise InputError("the tokenizer is not at hand, and only its size is needed")


def _checked_ranks(job: Job, *, are_sizes_known: bool) -> int:
    flags, launch = job.flags, job.launch
    if not (flags.has("ranks") or launch.ranks()):
        raise InputError("nothing says how many GPUs the job has")
    if not (are_sizes_known or flags.has("ranks") or launch.states_its_ranks):
        raise InputError("the file does not say how many GPUs the job has")
    ranks = job.ranks
    products = {"tensor x pipeline x context": flags.dense_ranks}
    if flags.has("num-experts"):
        products["expert x expert tensor x pipeline"] = flags.expert_ranks
    for name, product in products.items():
        if ranks % product:
            raise InputError(f"{ranks:,} is not a multiple of the {name} parallel size, {product:,}")
    return ranks
