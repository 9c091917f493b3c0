"""What Megatron's arguments call for."""

import hashlib
import json
from dataclasses import replace

from reftrain.checks.peaks import ADVICE
from reftrain.config.spec import Gather
from reftrain.errors import InputError
from reftrain.files import read_as
from reftrain.record.expected import Expected
from reftrain.record.model import Record
from reftrain.subjects.megatron.estimate.explain import LOAD_FIX, has_load_fix, predicted_load, predicted_savings
from reftrain.subjects.megatron.logs.arguments import UNDER_TEST, Arguments
from reftrain.subjects.megatron.releases.known import newer_than_known, release_of_dump

# Restated here, so that Megatron's own choice can be wrong.
_FP8_LAYERS = r"\.(linear_\w+|\w+_proj)\.weight\d*( |$)"
_BITS = {"torch.float16": 16, "torch.bfloat16": 16, "torch.uint8": 8, "fp16": 16, "bf16": 16, "fp8": 8}


def with_expectations(record: Record) -> Record:
    """Ready for the rules."""
    arguments = Arguments(read_as(dict[str, str], record.spec, f"{record.name} is not a whole record"))
    absent = dict(record.absent)
    absent["ledger"] = "Megatron's bytes have no exact ledger"
    if not record.losses:
        absent["losses"] = "no file of the run has a loss"
    if not record.peaks and not (record.logged and record.logged.ran_out_of_memory):
        absent["peaks"] = ADVICE
    counts = {rank.rank: rank.audit.elements for rank in record.ranks if rank.audit and rank.audit.elements}
    is_counted = bool(counts) and len(counts) == len(record.ranks)
    savings: dict[int | None, int] = {}
    try:
        savings = _counted_savings(counts, arguments) if is_counted else predicted_savings(record)
    except InputError as error:
        absent["saving"] = f"the saving cannot be predicted here: {error}"
    advice = []
    if record.resumed and not has_load_fix(record):
        # The probe itself lists what a load holds.
        advice = [LOAD_FIX] if is_counted else [*predicted_load(record), LOAD_FIX]

    mixed_precision = arguments.switch("first_last_layers_bf16") or arguments.text("te_precision_config_file")
    if mixed_precision:
        absent.setdefault("features", "the flags leave some layers out of FP8")
    if not any(seen.oracle for rank in record.ranks if rank.audit for seen in rank.audit.phases):
        absent.setdefault("oracle", "the run was made without the oracle")
    if not any(seen.update for rank in record.ranks if rank.audit for seen in rank.audit.phases):
        absent.setdefault("update", "the run's updates were not repeated")
    versions = (record.logged.versions if record.logged else {}) | record.environment
    expected = Expected(
        settings=arguments.deciding(),
        under_test=UNDER_TEST,
        spec_digest=hashlib.sha256(json.dumps(record.labels.get("flags")).encode()).hexdigest()[:16],
        ranks=arguments.count("world_size"),
        gather=_gather(arguments),
        overlap_reduce=arguments.switch("overlap_grad_reduce"),
        overlap_gather=arguments.switch("overlap_param_gather"),
        load_folder=arguments.text("load"),
        load_step=arguments.count("ckpt_step"),
        loads_moments=not (arguments.switch("no_load_optim") or arguments.switch("finetune")),
        load_advice=advice,
        warnings=newer_than_known(versions.get("megatron"), versions.get("transformer_engine")),
        finetunes=bool(arguments.switch("finetune")),
        asynchronous_save=bool(arguments.switch("async_save")),
        timeline=arguments.timeline(),
        state_bits=_state_bits(arguments),
        fp8_format=arguments.text("fp8"),
        fp8_layers=_FP8_LAYERS,
        has_oracle_tolerances=is_emulated(record) and record.labels.get("built_in") == "True",
        # Megatron's mock data is not our built-in corpus.
        oracle_leaves_out=("samples",) if arguments.switch("mock_data") else (),
        gather_saving_bytes=savings,
        deterministic=bool(arguments.switch("deterministic_mode")) or is_emulated(record),
        clip=arguments.number("clip_grad") or 0.0,
        replicas=_replicas(arguments),
        routes_tokens=bool(arguments.count("num_experts")),
    )
    return replace(record, expected=expected, absent=absent)


def _counted_savings(counts: dict[int, dict[str, int]], arguments: Arguments) -> dict[int | None, int]:
    """Gather drops the bf16 copy of each quantized element. `counts` are each rank's, and None is the last rank."""
    if arguments.switch("use_megatron_fsdp") or arguments.switch("use_torch_fsdp2"):
        raise InputError("with FSDP, a rank does not hold its weights whole")
    recipe, release = arguments.text("fp8_recipe"), release_of_dump(arguments)
    if recipe == "delayed" and arguments.switch("use_precision_aware_optimizer"):
        raise InputError("the precision-aware optimizer keeps larger masters for FP8 weights than for bf16 ones")
    # A dropped orientation is one byte more.
    for_quantized = 3 if recipe == "blockwise" and release.update_drops_blockwise_columns else 2
    for_plain = -2 if recipe == "mxfp8" and release.reuse_holds_plain_weights_twice else 0
    savings: dict[int | None, int] = {
        rank: for_quantized * elements.get("quantized", 0) + for_plain * elements.get("plain", 0)
        for rank, elements in counts.items()
    }
    return savings | {None: savings[max(counts)]}


def is_emulated(record: Record) -> bool:
    return record.environment.get("figures") == "emulated"


def _replicas(arguments: Arguments) -> int:
    tensor, stages, experts, expert_tensor = (
        arguments.count(f"{kind}_parallel_size") or 1
        for kind in ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    )
    sharing = min(tensor, experts * expert_tensor) if arguments.count("num_experts") else tensor
    return (arguments.count("world_size") or 1) // (stages * sharing)


def _state_bits(arguments: Arguments) -> dict[str, int]:
    names = {"master": "main_params_dtype", "exp_avg": "exp_avg_dtype", "exp_avg_sq": "exp_avg_sq_dtype"}
    bits = {kind: _BITS.get(arguments.get(name, ""), 32) for kind, name in names.items()}
    return bits | {"gradients": 32 if arguments.switch("accumulate_allreduce_grads_in_fp32") else 16}


def _gather(arguments: Arguments) -> Gather | None:
    gathers = arguments.switch("fp8_param_gather")
    if gathers is None:
        return None
    if not gathers:
        return "off"
    return "reuse" if arguments.switch("reuse_grad_buf_for_mxfp8_param_ag") else "on"
