"""What is needed to tell, in an argument dump of Megatron 0.14 to 0.21, the flags that were given from the rest.

Most arguments are named as their flags are, and are off by default. These are the exceptions.
"""

import re


def _table(pairs: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in pairs.split())


OFF = ("None", "False", "0", "0.0", "[]", "")

# Defaults other than off, as the dump prints them.
DEFAULTS = _table(
    """adam_beta1=0.9 adam_beta2=0.999 adam_eps=1e-08 attention_backend=AttnBackend.auto attention_dropout=0.1
    ckpt_format=torch_dist clip_grad=1.0 context_parallel_size=1 cp_comm_type=['p2p'] cross_entropy_fusion_impl=native
    cuda_graph_impl=none dataloader_type=single dist_ckpt_strictness=assume_ok_unexpected distributed_backend=nccl
    distributed_timeout_minutes=10 eval_iters=100 exp_avg_dtype=torch.float32 exp_avg_sq_dtype=torch.float32
    expert_gtp_weight_remat_size=1 expert_model_parallel_size=1
    fp8_amax_compute_algo=most_recent fp8_amax_history_len=1 fp8_interval=1 fp8_recipe=delayed gtp_weight_remat_size=1
    hidden_dropout=0.1 init_method_std=0.02 lr_decay_style=linear main_grads_dtype=torch.float32
    main_params_dtype=torch.float32 make_vocab_size_divisible_by=128 memory_snapshot_path=snapshot.pickle
    mlp_chunks_for_training=1 moe_layer_freq=1 moe_router_bias_update_rate=0.001
    moe_router_load_balancing_type=aux_loss moe_router_score_function=softmax moe_router_topk=2
    moe_token_dispatcher_type=allgather mscale=1.0 norm_epsilon=1e-05 layernorm_epsilon=1e-05
    num_dataset_builder_threads=1 num_distributed_optimizer_instances=1 num_query_groups=1 num_workers=2 optimizer=adam
    pipeline_model_parallel_size=1 rerun_mode=validate_results rotary_base=10000 rotary_percent=1.0
    rotary_scaling_factor=1.0 seed=1234 softmax_type=vanilla tensor_model_parallel_size=1
    tensorboard_log_interval=1 tensorboard_queue_size=1000
    timing_log_option=minmax transformer_impl=transformer_engine weight_decay=0.01 weight_decay_incr_style=constant
    attention_cp_layout=zigzag check_optimizer_step_success=True export_model_type=GPTModel
    gtp_remat_num_sequence_shards=1 rmsnorm_impl=te"""
)

# Arguments that default to another's value.
COPIES = _table(
    """start_weight_decay=weight_decay end_weight_decay=weight_decay encoder_num_layers=num_layers
    encoder_seq_length=seq_length expert_tensor_parallel_size=tensor_model_parallel_size
    moe_ffn_hidden_size=ffn_hidden_size eval_global_batch_size=global_batch_size
    eval_micro_batch_size=micro_batch_size tensor_parallel_num_weight_shards=tensor_model_parallel_size
    expert_tensor_parallel_num_weight_shards=expert_tensor_parallel_size"""
)

# Arguments that are on until this flag is given.
TURNED_OFF_BY = _table(
    """add_bias_linear=disable-bias-linear add_position_embedding=no-position-embedding
    check_for_nan_in_loss_and_grad=no-check-for-nan-in-loss-and-grad
    ckpt_fully_parallel_save=no-ckpt-fully-parallel-save
    create_attention_mask_in_dataloader=no-create-attention-mask-in-dataloader
    enable_gloo_process_groups=disable-gloo-process-groups use_gloo_process_groups=disable-gloo-process-groups
    enable_one_logger=no-one-logger fp8_wgrad=no-fp8-wgrad gradient_accumulation_fusion=no-gradient-accumulation-fusion
    masked_softmax_fusion=no-masked-softmax-fusion mmap_bin_files=no-mmap-bin-files pad_vocab_size=no-pad-vocab-size
    perform_initialization=no-initialization"""
)

RENAMED = _table(
    """fp8=fp8-format layernorm_epsilon=norm-epsilon deprecated_use_mcore_models=use-mcore-models
    nccl_ub=use-nccl-ub layernorm_zero_centered_gamma=apply-layernorm-1p"""
)

# None of these says anything about a GPT's training that another argument does not.
PASSED_OVER = re.compile(
    r"""
    # Worked out by Megatron, or about the process that printed the dump.
    _\w+ | (local_)?rank | world_size | data_parallel_size | (consumed|skipped)_\w+ | params_dtype | use_dist_ckpt
    | (transformer|virtual)_pipeline_model_parallel_size | accumulate_allreduce_grads_in_fp32
    | batch_parallel_size | tensor_parallel_num_sequence_shards
    # For other models, and for inference and reinforcement learning.
    | (bert|dino|indexer|retro|retriever|mask|img|swin|relative_attention|mamba|gdp|dsa|linear|mhc)_\w+
    | (inference|rl|grpo|logits)_\w+ | vision_\w+_type | (classes|data_per_class)_fraction | num_(channels|classes)
    | data_sharding | head_lr_mult | iter_per_epoch | patch_dim | query_in_block_prob | sample_rate | short_seq_prob
    | max_tokens_to_oom | mlp_chunks_for_prefill | offset_sampling_seed_by_dp_rank | refit_method
    | use_mamba_mem_eff_path | (csa|gdn|langrl|disagg|kv_cache|output_projection|wide_residual)_\w+
    | disable_chunked_prefill | finetune_data_split | sft_loss_log_mode | export_kv_cache_quant
    # Settings of a feature that another argument turns on.
    | (muon|lion|sgd|mup|qk_clip|tiktoken|tp_comm(?!_overlap$)|moe_paged_stash|moe_hybridep|megatron_fsdp)_\w+
    | fim_(?!data$)\w+ | (kv_lora_rank|qk_head_dim|qk_pos_emb_head_dim|v_head_dim) | rope_scaling_factor
    | (initial|min)_loss_scale | loss_scale_window | hysteresis | lr_wsd_decay_style | mtp_loss_scaling_factor
    | num_layers_at_(start|end)_in_bf16 | fp4_recipe | kitchen_attention_backend | batch_invariant_backend
    | cuda_graph_(scope|warmup_steps) | (optimizer|activation)_offload_fraction | min_offloaded_tensor_size
    | pin_cpu_\w+ | (data_parallel|outer_dp)_sharding_strategy | strict_fsdp_dtensor_load | torch_fsdp2_\w+
    | moe_(deepep_num_sms|flex_dispatcher_backend|token_drop_policy|upcycling_granularity|\w+_[fb]wd_dtype)
    | use_layer_wise_param_layout | use_tokenizer_model_from_checkpoint_args | sft_tokenizer_prompt_format
    | tokenizer_sentencepiece_\w+ | null_tokenizer_pad_id | mid_level_dataset_surplus | error_injection_type
    | ckpt_fully_parallel_(load|save)_\w+ | async_(ckpt_\w+|strategy) | non_persistent_local_ckpt_algo
    | replication_factor | profile_\w+ | manual_gc_eval | batch_invariant_collective | layer_wise_param_layout
    | min_dynamic_context_parallel_size | moe_router_(qb|quantile_balancing)_\w+ | mtp_(ce|kd)_\w+ | spiky_loss_factor
    | original_max_position_embeddings | tokenizer_hf_\w+ | triton_autotune_\w+
    # Kernels and overlap that are on by default.
    | (bias_\w+|apply_rope|gradient_reduce_div)_fusion | align_(grad_reduce|param_gather) | overlap_p2p_comm
    | async_tensor_model_parallel_allreduce | clone_scatter_output_in_embedding | scatter_gather_tensors_in_pipeline
    # Monitoring and storage.
    | (inprocess|straggler|flight_recorder|one_logger|app_tag|adlr_autoresume|ft)_\w+ | barrier_with_L1_time
    | log_loss_scale_to_tensorboard | exit_signal | enable_msc | dist_ckpt_workers | save_tokenizer_assets
    | ckpt_load_validate_sharding_integrity | async_write_results_mp_mode | stream_ckpt_dequant
    | persistent_workers | pin_memory
    """,
    re.VERBOSE,
)
