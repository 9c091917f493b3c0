"""Equivalent on Megatron: each variant's job, and the checks of checkpoints between layouts."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from reftrain.checks.cases import Case
from reftrain.checks.equality import loads_what_was_saved
from reftrain.checks.equivalence import TOLERANCES, resumes_its_randomness, same_numbers
from reftrain.checks.plan import Check
from reftrain.checks.variants import Setting, Variant, variant_of
from reftrain.checks.verdict import Verdict
from reftrain.config.arms import Arm
from reftrain.config.flags import without
from reftrain.errors import CheckError, HangError, InputError, RunError
from reftrain.record.model import Record
from reftrain.runner.comparisons import TWO_STEPS, Comparisons, verdict_on
from reftrain.subjects.megatron.job.job import Job
from reftrain.subjects.megatron.rank.main import InRank
from reftrain.subjects.megatron.releases.known import release_of
from reftrain.subjects.megatron.suite.ranks import Ranks
from reftrain.subjects.megatron.suite.scenario import Scenario
from reftrain.subjects.megatron.suite.settings import built_in_settings, plainest, settings_of_script
from reftrain.subjects.scenarios import CLASSIC_GPT, DEEPSEEK, MEGATRON

_BUILT_IN = {"moe": MEGATRON, "deepseek": DEEPSEEK, "gpt": CLASSIC_GPT}
_USUAL_RANKS, _MOST_RANKS = 4, 8
_PLAIN = Case("plain", Arm("off"), 2)
_LISTENER = "reftrain.subjects.megatron.rank.comparing:Comparing"
# With these, the numbers rightly depend on the layout, or a sum is rounded to 16 bits, or Adam has no gradient to show.
_UNCOMPARABLE = """moe-input-jitter-eps moe-router-force-load-balancing moe-expert-capacity-factor
    moe-pad-expert-input-to-capacity data-parallel-random-init grad-reduce-in-bf16 main-grads-dtype main-params-dtype
    exp-avg-dtype exp-avg-sq-dtype optimizer lr-wsd-decay-iters lr-wsd-decay-samples decoupled-min-lr eod-mask-loss"""
_UNCOMPARABLE_LOSSES = {"global_aux_loss", "sinkhorn"}
# It forbids some fusions, and rounding is allowed for anyway.
_NEEDLESS = "deterministic-mode"
# Megatron refuses these beside a schedule in iterations.
_NO_OWN_SCHEDULE = without("train-samples", "lr-decay-samples", "lr-warmup-samples", "lr-warmup-fraction")
_NO_DROPOUT = ("--hidden-dropout", "0", "--attention-dropout", "0")
_PADDED = """--use-distributed-optimizer --overlap-grad-reduce --ddp-pad-buckets-for-high-nccl-busbw"""
_TOPICS = {"gradients": "other layouts", "resume": "a resume's random states", "checkpoint": "a load in another layout"}


def _checks_of_checkpoints(models: Sequence[str]) -> list[Check]:
    rules = {"resume": resumes_its_randomness, "checkpoint": loads_what_was_saved}
    return [Check("Equivalent", name, rule, (model,)) for model in models for name, rule in rules.items()]


def _run_name(variant: Variant, role: str) -> str:
    return f"{variant.model}-{role}" if variant.precision == "fp32" else f"{variant.model}-{variant.precision}-{role}"


def _comparable_routing(job: Job, variant: Variant) -> list[str]:
    words = []
    if _UNCOMPARABLE_LOSSES & set(job.flags.words_of("moe-router-load-balancing-type")):
        words += ["--moe-router-load-balancing-type", "aux_loss", "--moe-aux-loss-coeff", "1e-2"]
        if job.flags.value("moe-router-topk") == 1:  # a softmax over one expert would have no gradient
            words += ["--moe-router-pre-softmax"]
    if variant.uses_all_experts and job.flags.has("num-experts"):
        words += without("moe-router-num-groups", "moe-router-group-topk")
        words += ["--moe-router-topk", str(job.flags.get("num-experts"))]
    return words


def _fewest_ranks(job: Job, variant: Variant) -> int:
    replicas = math.lcm(*(setting.replicas for setting in variant.settings))
    instances = job.flags.value("num-distributed-optimizer-instances")
    return math.lcm(job.flags.dense_ranks * replicas, job.flags.expert_ranks * instances)


class MegatronComparisons(Comparisons):
    """The models are small on real GPUs too, since the plainest form has one rank."""

    def __init__(self, root: Path, scenario: Scenario, ranks: Ranks, *, thorough: bool, against: bool) -> None:
        self._ranks, self._is_built_in, self._recipe = ranks, scenario.is_built_in, str(scenario.job.recipe)
        self._gathers = not scenario.job.why_no_gather
        small = replace(scenario, hardware=replace(scenario.hardware, emulated=True))
        scenarios = {"script": replace(small, custom=(*small.custom, "--fp8-recipe", self._recipe))}
        if self._is_built_in:
            scenarios = {
                name: replace(small, script=script, custom=("--global-batch-size", "4", "--ranks", "2"))
                for name, script in _BUILT_IN.items()
            }
        self._given, self._scenarios = scenario, scenarios
        hardware = scenario.hardware
        # On a real GPU, fp32 is to be fp32, and attention is to repeat its bits. The emulator's always does.
        self._variables = {"NVIDIA_TF32_OVERRIDE": "0", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": str(int(hardware.emulated))}
        self._obstacle = ""
        models: Mapping[str, Sequence[Setting]]
        try:
            models = {
                name: built_in_settings(one.job.flags, emulated=hardware.emulated, has_apex=hardware.has_apex)
                if self._is_built_in
                else list(settings_of_script(one.job.flags, one.job.replicas, emulated=hardware.emulated))
                for name, one in scenarios.items()
            }
        except InputError as error:  # on real GPUs, the other checks take the script as it is
            models, self._obstacle = {"script": []}, f"the script cannot be shrunk for one rank: {error}"
        super().__init__(root, models, thorough=thorough)
        self.checks += _checks_of_checkpoints(list(models))
        self.checks += [Check("Equivalent", "against", same_numbers, (model,)) for model in models if against]

    def _variants(self, model: str) -> list[Variant]:
        """A user's job is tried in each precision, with all the settings that allow it."""
        if self._is_built_in:
            return super()._variants(model)
        settings = self.models[model]
        if not settings:
            return []
        runs = (
            [one for one in settings if not one.needs_16_bits],
            [one for one in settings if not one.rounds_otherwise],
            settings,
        )
        # Both sides keep the job's grouped experts, without which Megatron refuses to recompute their activation.
        experts = tuple(word for one in self._setting(model, "grouped-gemm") for word in one.flags)
        variants = dict.fromkeys(variant_of(model, run) for run in runs if run)
        return [
            *(replace(one, premise=experts) if one.precision == "recipe" else one for one in variants),
            Variant(model, tuple(settings), "fp8", uses_all_experts=True),
        ]

    def _setting(self, model: str, name: str) -> list[Setting]:
        """One, or none if the model has no such setting."""
        return [setting for setting in self.models[model] if setting.name == name]

    @property
    def left_out(self) -> list[str]:
        """What a user's job has, and neither side of a comparison."""
        if self._is_built_in or self._obstacle:
            return []
        flags = self._scenarios["script"].job.flags
        found = [" ".join(flags.words_of(name)) for name in _UNCOMPARABLE.split() if flags.has(name)]
        found += sorted(_UNCOMPARABLE_LOSSES & set(flags.words_of("moe-router-load-balancing-type")))
        found += ["dropout"] * any(flags.value(f"{place}-dropout") for place in ("hidden", "attention"))
        # On real GPUs the cases have all that shrinking takes away, so nothing else names it.
        named = self._given.untested([_PLAIN])
        found += [lost for lost in self._scenarios["script"].untested([_PLAIN]) if lost not in named]
        return [one for one in found if one != "--optimizer adam"]

    def untested(self, check: Check) -> list[str]:
        """A script's setting is tried in several precisions, and a pass in one says nothing of another."""
        if self._is_built_in or check.name == "against":
            return []
        if self._obstacle or check.name != "gradients":
            return [_TOPICS[check.name]] if self.judge(check).outcome == "skipped" else []
        skipped = (variant for variant, verdict in self.findings_on(check).items() if verdict.outcome == "skipped")
        return [f"the gradients with {variant} in {self.precision_of(variant)}" for variant in skipped]

    def precision_of(self, variant: Variant) -> str:
        if variant.precision != "recipe":
            return self._recipe if variant.precision == "fp8" else variant.precision
        return "bf16" if self._recipe == "delayed" else self._recipe + " with gather" * self._gathers

    def job_of(self, variant: Variant) -> Job:
        scenario = self._scenarios[variant.model]
        job = scenario.job_of(_PLAIN).with_flags(_NO_OWN_SCHEDULE)
        widest = max(2, job.size("tensor-model")) * job.flags.get("make-vocab-size-divisible-by", 128)
        job = job.with_flags(
            plainest(job.flags), without(*_UNCOMPARABLE.split(), _NEEDLESS), _NO_DROPOUT, TWO_STEPS, variant.flags
        )
        if not job.flags.has("moe-grouped-gemm") and self._setting(variant.model, "grouped-gemm"):
            job = job.with_flags(release_of(scenario.megatron.version).ungrouped_experts)
        job = self._in_precision_of(variant, job.with_flags(_comparable_routing(job, variant)))
        # Megatron pads the vocabulary to a multiple of this and of the tensor-parallel size.
        padding = ["--make-vocab-size-divisible-by", str(widest // job.size("tensor-model"))]
        return job.with_flags(padding, ["--ranks", str(_fewest_ranks(job, variant))])

    def _in_precision_of(self, variant: Variant, job: Job) -> Job:
        in_fp8 = job.with_flags(["--fp8-recipe", self._recipe])
        if variant.precision == "fp8":
            return in_fp8
        # Delayed scaling remembers each rank's earlier microbatches, so no two layouts round alike.
        if variant.precision == "recipe" and self._recipe != "delayed":
            return in_fp8.with_flags(["--use-distributed-optimizer"]).with_gather(self._gathers)
        without_bf16 = without("bf16") if variant.precision == "fp32" else []
        return job.with_flags(self._scenarios[variant.model].without_fp8, without_bf16)

    def fits(self, variant: Variant, *, thorough: bool) -> bool:
        job = self.job_of(variant)
        in_a_round = job.replicas * job.flags.get("micro-batch-size")
        in_a_round *= job.stages if job.flags.has("num-virtual-stages-per-pipeline-rank") else 1
        return (
            job.ranks <= (_MOST_RANKS if thorough else _USUAL_RANKS)
            and job.flags.get("global-batch-size") % in_a_round == 0
        )

    def make(self, variant: Variant, record: Path) -> None:
        self._run(self.job_of(variant), record, last_step=2)

    def _run(self, job: Job, record: Path, last_step: int) -> None:
        if job.ranks > 1 and not self._ranks.can_vary:
            raise InputError("the launcher has no {ranks}, so the layout cannot be varied")
        reads_our_corpus = self._is_built_in or self._scenarios["script"].needs_a_corpus
        data = [*without("mock-data"), "--data-path", str(self._ranks.corpus)] if reads_our_corpus else []
        job = job.with_flags(
            data, ["--exit-interval", str(last_step), "--data-cache-path", str(record.parent / "data-cache")]
        )
        try:
            self._ranks.run(job, [InRank(_LISTENER, (last_step,))], record.parent, self._variables)
        except HangError as error:
            raise CheckError(f"Megatron accepts it, and then hangs: {error}") from error

    def judge(self, check: Check) -> Verdict:
        if self._obstacle:
            return Verdict("skipped", [self._obstacle], check.rule.claim)
        if check.name == "gradients":
            return super().judge(check)
        try:
            verdict = self._judge_checkpoint(check)
        except RunError as error:
            verdict = verdict_on(error)
        return replace(verdict, claim=check.rule.claim)

    def failures(self, check: Check, verdict: Verdict) -> list[tuple[list[str], Verdict]]:
        """What did not pass behind the check's verdict, each with the flags of its job."""
        if verdict.outcome in ("passed", "skipped"):
            return []
        if check.name == "gradients":
            red = (found for found in self.findings_on(check).items() if found[1].outcome in ("failed", "no verdict"))
            return [(self.job_of(variant).flags.words(), failure) for variant, failure in red]
        _, *savers = shlex.split((self.runs.root / f"{check.cases[0]}-saver/command").read_text())
        return [([*savers, "--load", "DIR"], verdict)]

    def _judge_checkpoint(self, check: Check) -> Verdict:
        """One run saves after step 2, and goes on. A second resumes it, and a third loads it otherwise."""
        (model,) = check.cases
        if self._is_built_in:
            saving = [Setting("padded", tuple(_PADDED.split()), replicas=2), *self._setting(model, "ep")]
            loading = self._setting(model, "tp-sp")
        else:
            saving = [setting for setting in self.models[model] if not setting.needs_16_bits]
            # Experts that are split otherwise have an optimizer of their own, and no Megatron loads two into one.
            loading = self._setting(model, "ep") or self._setting(model, "etp")
            loading += self._setting(model, "tp") if loading and loading[0].name == "etp" else []
        own = self._scenarios[model].job.flags
        dropout = [
            word for name in ("hidden-dropout", "attention-dropout") for word in (own.words_of(name) or without(name))
        ]
        shared = [
            *dropout,
            "--use-distributed-optimizer",
            *release_of(self._scenarios[model].megatron.version).portable_checkpoints,
        ]
        return self._save_and_load(check, Variant(model, tuple(saving), "fp32", tuple(shared)), tuple(loading))

    def _save_and_load(self, check: Check, in_fp32: Variant, loading: tuple[Setting, ...]) -> Verdict:
        def run(name: str, variant: Variant, last_step: int, *flags: str) -> Record:
            job = self.job_of(variant).with_flags(flags)
            return self.runs.once(_run_name(variant, name), lambda record: self._run(job, record, last_step))

        errors = []
        # Some kernels have no fp32 form, which may show only in a step.
        for saved in (in_fp32, replace(in_fp32, precision="bf16")):
            checkpoints = str(self.runs.root / _run_name(saved, "saver") / "checkpoints")
            try:
                saver = run("saver", saved, 3, "--save", checkpoints, "--save-interval", "2")
                break
            except RunError as error:
                errors.append(error)
        else:
            raise errors[1] if isinstance(errors[0].__cause__, InputError) else errors[0]
        if check.name == "resume":
            try:
                resumed = run("resumed", saved, 3, "--load", checkpoints)
            except RunError as error:  # a job has no right to refuse its own checkpoint
                verdict = verdict_on(error)
                return replace(verdict, outcome="failed") if verdict.outcome == "skipped" else verdict
            return check.rule(saver, resumed, tolerance=TOLERANCES["fp32"])
        return check.rule(saver, run("loader", replace(saved, settings=loading), 2, "--load", checkpoints))
