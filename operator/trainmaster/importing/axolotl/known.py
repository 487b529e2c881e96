"""Axolotl's keys that are not translated."""

from trainmaster.importing.keys import GENERATING, KERNELS, LAUNCHING, LOADING, LOGGING, MEMORY, SAVING, SECRET, Known

HARMLESS_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin", "ExpertParallelPlugin", "SwanLabPlugin")
KNOWN = Known(
    not_needed={
        SECRET: "hf_token hub_token hf_use_auth_token *_api_key *_secret *_webhook_url",
        KERNELS: """attn_implementation flash_attention xformers_attention sdp_attention flex_attention sage_attention
            eager_attention flex_attn_compile_kwargs flash_attn_* flash_optimum gemma4_hybrid_attn_impl sdpa_varlen
            large_head_attention fused_attn_kernel experts_implementation liger_* cut_cross_entropy lora_*_kernel
            chunked_cross_entropy* use_kernels use_scattermoe use_sonicmoe use_dsv4_kernels use_glm_dsa_kernels
            unsloth_* tf32 torch_compile* deepcompile dpo_use_liger_kernel fp8_enable_fsdp_float8_all_gather""",
        MEMORY: """gradient_checkpointing gradient_checkpointing_kwargs selective_checkpointing activation_offloading
            layer_offloading tiled_mlp* fsdp fsdp_* fp32_norm* embeddings_skip_upcast expert_parallel_num_* gc_steps
            gc_collect_steps torch_empty_cache_steps max_memory gpu_memory_limit eval_batch_size heads_k_stride
            ring_attn_func precompute_ref_log_probs quantize_moe_experts lora_on_cpu""",
        "rows are packed here, and never padded": """pad_to_sequence_len pad_to_multiple_of eval_sample_packing
            sample_packing_* multipack_real_batches batch_flattening dpo_padding_free total_num_tokens
            total_supervised_tokens""",
        LOADING: """dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory skip_prepare_dataset
            num_dataset_shards_to_save dataloader_pin_memory dataloader_num_workers dataloader_prefetch_factor
            remove_unused_columns push_dataset_to_hub low_cpu_mem_usage experimental_skip_move_to_device
            qlora_sharded_model_loading base_model_ignore_patterns *_multipack_buffer_size torchdistx_path strict""",
        "told from the model's files": """model_type type_of_model tokenizer_type tokenizer_use_fast is_*_derived_model
            cls_model_config lora_fan_in_fan_out""",
        "rows are always shuffled": "shuffle_merged_datasets shuffle_before_merging_datasets",
        LOGGING: """logging_steps wandb_* use_wandb mlflow_* use_mlflow hf_mlflow_log_artifacts use_tensorboard
            comet_* use_comet trackio_* use_trackio swanlab_* use_swanlab otel_* use_otel_metrics profiler_steps*
            include_tkps include_tokens_per_second debug loss_watchdog_* eval_table_size eval_max_new_tokens
            do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_* generate_samples num_generation_samples
            generation_*""",
        SAVING: """saves_per_epoch evals_per_epoch save_strategy eval_strategy evaluation_strategy save_first_step
            save_only_model save_safetensors dynamic_checkpoint auto_resume_from_checkpoints hub_strategy
            tokenizer_save_jinja_files metric_for_best_model greater_is_better eval_sequence_len""",
        LAUNCHING: "ddp ddp_* device device_map local_rank world_size use_ray ray_* resources_per_worker vllm",
        GENERATING: "gradio_* merge_lora merge_method",
    },
    no_equal={
        "neftune_noise_alpha": "it adds noise to the embeddings",
        "loraplus_lr_ratio embedding_lr embedding_lr_scale lr_groups": "it gives some weights another learning rate",
        "lr_quadratic_warmup lr_scheduler_kwargs lr_div_factor jagged_restart_*": "it reshapes the schedule",
        "optim_args optim_target_modules adam_beta3 adam_epsilon2 dion_* qgalore_*": "it sets up another optimizer",
        "relora relora_*": "it merges and restarts the adapter as it trains",
        "lisa_* unfrozen_parameters peft_layers_* peft_trainable_token_indices": "it trains only some of the weights",
        "lora_rank_pattern lora_alpha_pattern": "it gives layers different ranks or scales",
        "peft peft_init_lora_weights peft_layer_replication peft_ensure_weight_tying": "it builds another adapter",
        "qat quantization use_onebitllms nvfp4_merge_aware dsv4_fp4_grouped_mode": "it trains for a quantized format",
        "gptq gptq_* llama4_linearized_experts": "it reads a model that is stored in another form",
        "llmcompressor": "it keeps the model sparse",
        "use_eaft eaft_* diffusion ebft orpo_alpha center_rewards_coefficient": "it changes the loss",
        "dpo_label_smoothing dpo_use_weighting dpo_loss_weights rpo_alpha": "it changes the preference loss",
        "process_reward_model": "it trains a model that rates each step of an answer",
        "train_on_inputs": "it trains on the prompts too",
        "curriculum_sampling": "it trains on the rows in the file's order",
        "dataset_exact_deduplication min_sample_len dataset_shard_* dataloader_drop_last": "it leaves rows out",
        "max_prompt_len max_packed_sequence_len": "it cuts rows in another way",
        "tokenizer_use_mistral_common": "it builds chats with mistral-common, whose tokens may not be the template's",
        "tokenizer_legacy": "it changes where the tokenizer puts spaces",
        "added_tokens_overrides fix_untrained_tokens shrink_embeddings": "it rewrites tokens or their embeddings",
        "use_pose pose_* scaling_softmax* s2_attention": "it changes positions or attention",
        "image_size image_resize_algorithm processor_kwargs role_boundaries": "it prepares images in its own way",
        "auto_find_batch_size": "it shrinks the batch until it fits",
        "trainer_cls": "it runs a trainer of your own",
        "resume_from_checkpoint": "it resumes from Axolotl's checkpoint",
        "hub_revision": "it uploads to a branch",
    },
    neutral={"peft_init_lora_weights": True, "min_sample_len": 2},
)
OF_A_DATASET = Known(
    not_needed={LOADING: "trust_remote_code preprocess_shards"},
    no_equal={
        "shards shards_idx skip": "it leaves rows out",
        "drop_system_message": "it drops the rows' system messages",
        "split_thinking": "it rewrites the answers",
        "message_field_training_detail": "it masks stretches of a turn by their offsets",
        "input_transform conversation input_format field_human field_model": "it builds prompts in another way",
    },
)
OF_GRPO = Known(
    not_needed={
        "the trainer writes the answers; see grpo.rollouts": "use_vllm vllm_mode vllm_server_* vllm_enable_sleep_mode",
        LOGGING: "log_completions num_completions_to_print",
        KERNELS: "use_liger_loss reward_num_workers",
    },
    no_equal={
        "top_p top_k min_p repetition_penalty generation_kwargs": "it narrows the sampling",
        "num_iterations generation_batch_size replay_* reroll_*": "it trains on answers in several steps",
        "loss_type scale_rewards epsilon_high importance_sampling_level": "it changes the loss",
        "multi_objective_aggregation": "it changes how rewards are summed",
        "sync_ref_model ref_model_*": "it moves the reference",
        "rollout_func": "it writes the answers with your own code",
    },
    neutral={
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "num_iterations": 1,
        "loss_type": "dapo",
        "scale_rewards": True,
        "importance_sampling_level": "token",
        "multi_objective_aggregation": "sum_then_normalize",
    },
)
