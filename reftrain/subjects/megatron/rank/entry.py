"""Stands in for pretrain_gpt.py and, given a layer pattern, for pretrain_hybrid.py. The wheels have neither.

    torchrun --nproc_per_node 2 entry.py [Megatron flags]

It goes by what the Megatron at hand offers, and imports nothing of reftrain, which a rank may not have installed.
Every rank reads its own copy of each batch, so tensor-parallel ranks need no broadcast.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.core.transformer.spec_utils import import_module
from megatron.core.utils import get_attr_wrapped_model, get_batch_on_this_cp_rank
from megatron.training import argument_utils, arguments, get_args, get_tokenizer, global_vars, initialize, pretrain
from megatron.training.utils import get_blend_and_blend_per_split

BATCH = ("tokens", "position_ids", "attention_mask", "labels", "loss_mask")
# These ask for other datasets or losses than those of plain pretraining.
UNSUPPORTED = ("sft", "fim_data", "use_varlen_dataset", "dataloader_inter_document_masking", "logits_load_dir")
# From 0.19 on, Megatron builds these models by itself.
UNSUPPORTED_MODELS = (
    "experimental_attention_variant",
    "heterogeneous_layers_config_path",
    "use_legacy_models",
    "hybrid_layer_pattern",
)


def refuse(options: tuple[str, ...]) -> None:
    for option in options:
        if getattr(get_args(), option, None):
            flag = "--" + option.replace("_", "-")
            raise ValueError(f"{flag} needs Megatron's own entry script: give a checkout in place of the wheel")


def build_model(
    pre_process: bool = True,
    post_process: bool = True,
    vp_stage: int | None = None,
    config: Any = None,
    pg_collection: Any = None,
) -> Any:
    """One pipeline stage of the model, for 0.17 and 0.18."""
    refuse(UNSUPPORTED_MODELS)
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    stage = {"use_transformer_engine": args.transformer_impl == "transformer_engine", "vp_stage": vp_stage}
    norms = {"normalization": args.normalization, "qk_l2_norm": args.qk_l2_norm}
    if args.spec:
        decoder = import_module(args.spec)
    else:
        decoder = gpt_layer_specs.get_gpt_decoder_block_spec(config, **stage, **norms)
    multi_token_prediction = None
    if args.mtp_num_layers:
        last_layer = gpt_layer_specs.get_gpt_decoder_layer_specs(config, **stage, **norms)[-1]
        multi_token_prediction = gpt_layer_specs.get_gpt_mtp_block_spec(config, last_layer, **stage)
    return GPTModel(
        config,
        decoder,
        mtp_block_spec=multi_token_prediction,
        pre_process=pre_process,
        post_process=post_process,
        vp_stage=vp_stage,
        pg_collection=pg_collection,
        vocab_size=args.padded_vocab_size,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        fp16_lm_cross_entropy=args.fp16_lm_cross_entropy,
        max_sequence_length=args.max_position_embeddings,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rope_scaling=args.use_rope_scaling,
    )


def embedding_ranks(pipeline_ranks: list[int]) -> list[int]:
    """The ranks that hold a copy of the embedding, and so add up its gradient."""
    args = get_args()
    ranks = {pipeline_ranks[0]}
    if not args.untie_embeddings_and_output_weights:
        ranks.add(pipeline_ranks[-1])
    if args.mtp_num_layers and len(pipeline_ranks) > 1:
        ranks.update(get_mtp_ranks(pipeline_ranks, arguments.core_transformer_config_from_args(args)))
    return sorted(ranks)


def build_datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
    """Megatron's own training, validation and test sets, so that the samples are those of pretrain_gpt.py."""
    refuse(UNSUPPORTED)
    args = get_args()
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        tokenizer=get_tokenizer(),
        blend=blend,
        blend_per_split=blend_per_split,
        split=args.split,
        mid_level_dataset_surplus=args.mid_level_dataset_surplus,
        multiple_validation_sets=args.multiple_validation_sets,
        full_validation=args.full_validation,
        random_seed=args.seed,
        sequence_length=args.seq_length,
        path_to_cache=args.data_cache_path,
        mmap_bin_files=args.mmap_bin_files,
        create_attention_mask=args.create_attention_mask_in_dataloader,
        reset_attention_mask=args.reset_attention_mask,
        reset_position_ids=args.reset_position_ids,
        eod_mask_loss=args.eod_mask_loss,
        allow_ambiguous_pad_tokens=args.allow_ambiguous_pad_tokens,
    )
    dataset = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(dataset, sample_counts, lambda: True, config).build()


# Megatron then calls it on every rank, and not only on the first of each tensor-parallel group.
build_datasets.is_distributed = True  # type: ignore[attr-defined]


def next_batch(batches: Iterator[dict[str, torch.Tensor]], model: Any) -> dict[str, Any]:
    batch: dict[str, Any] = dict.fromkeys(BATCH)
    if not any(get_attr_wrapped_model(model, role) for role in ("pre_process", "post_process", "mtp_process")):
        return batch
    for name, tensor in next(batches).items():
        if name in BATCH:
            batch[name] = tensor.cuda(non_blocking=True)
    if get_args().context_parallel_size > 1:
        # Later releases first ask whether each batch has a group of its own, under one name or another.
        second_parameter = list(inspect.signature(get_batch_on_this_cp_rank).parameters)[1]
        fixed_group = [] if second_parameter == "cp_group" else [False]
        batch = get_batch_on_this_cp_rank(batch, *fixed_group, cp_group=parallel_state.get_context_parallel_group())
    return batch


def summed_loss(loss_mask: torch.Tensor, token_losses: torch.Tensor) -> tuple[Any, ...]:
    """The sum to train on, the count of tokens that Megatron divides it by, and both for the log."""
    weights = loss_mask.flatten().float()
    total = (token_losses.flatten().float() * weights).sum()
    count = weights.sum()
    return total, count.int(), {"lm loss": torch.stack([total.detach(), count])}


def forward_step(
    batches: Iterator[dict[str, torch.Tensor]], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Any]:
    batch = next_batch(batches, model)
    # With --overlap-moe-expert-parallel-comm, Megatron asks for a plan of the forward pass, and runs that itself.
    forward = model.build_schedule_plan if return_schedule_plan else model
    inputs = batch["tokens"], batch["position_ids"], batch["attention_mask"]
    output = forward(*inputs, labels=batch["labels"], loss_mask=batch["loss_mask"])
    return output, functools.partial(summed_loss, batch["loss_mask"])


def main() -> None:
    defaults = {"tokenizer_type": "GPT2BPETokenizer"}
    train = functools.partial(
        pretrain,
        train_valid_test_dataset_provider=build_datasets,
        model_type=ModelType.encoder_or_decoder,
        forward_step_func=forward_step,
        get_embedding_ranks=embedding_ranks,
    )
    if not hasattr(arguments, "parse_and_validate_args"):
        train(model_provider=build_model, args_defaults=defaults)
        return
    args = arguments.parse_and_validate_args(args_defaults=defaults)
    if not hasattr(argument_utils, "gpt_config_from_args"):
        train(argument_utils.pretrain_cfg_container_from_args(args), model_provider=build_model)
        return
    describe = (
        argument_utils.hybrid_config_from_args if args.hybrid_layer_pattern else argument_utils.gpt_config_from_args
    )
    config = argument_utils.pretrain_cfg_container_from_args(args, describe(args))
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(config)
    # 0.20 leaves the tokenizer and the logs' writers to this script. In others, the parser or `initialize` builds them.
    if hasattr(global_vars, "initialize_runtime_services") and not hasattr(initialize, "initialize_runtime_services"):
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    train(config)


if __name__ == "__main__":
    main()
