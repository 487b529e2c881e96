"""LLaMA-Factory's keys that are not translated."""

from trainmaster.importing.keys import GENERATING, KERNELS, LAUNCHING, LOADING, LOGGING, MEMORY, SAVING, SECRET, Known

KNOWN = Known(
    not_needed={
        SECRET: "hub_token *_hub_token *_api_key *_secret *_webhook_url",
        KERNELS: """flash_attn enable_liger_kernel use_liger_kernel use_unsloth use_v1_kernels tf32 torch_compile*
            fp8_backend fp8_enable_fsdp_float8_all_gather bias_activation_fusion apply_rope_fusion moe_grouped_gemm""",
        MEMORY: """gradient_checkpointing gradient_checkpointing_kwargs disable_gradient_checkpointing use_reentrant_gc
            use_unsloth_gc upcast_layernorm upcast_lmhead_output fsdp fsdp_* per_device_eval_batch_size
            eval_accumulation_steps torch_empty_cache_steps offload_folder quantization_device_map use_kt
            kt_cpu_activation use_distributed_optimizer overlap_param_gather overlap_grad_reduce sequence_parallel
            expert_model_parallel_size moe_token_dispatcher_type recompute_granularity""",
        LOADING: """overwrite_cache cache_dir preprocessing_* dataloader_num_workers dataloader_pin_memory
            dataloader_prefetch_factor dataloader_persistent_workers data_shared_file_system low_cpu_mem_usage
            use_fast_tokenizer remove_unused_columns streaming buffer_size""",
        "no video or sound is read": "video_* audio_sampling_rate use_audio_in_video",
        LOGGING: """logging_* log_level report_to run_name plot_loss disable_tqdm print_param_status use_swanlab
            swanlab_* include_num_input_tokens_seen include_effective_tokens_per_second compute_accuracy
            enable_torch_profiler profiler_* profile_modules""",
        SAVING: """save_strategy eval_strategy evaluation_strategy do_eval eval_on_start eval_on_each_dataset
            save_only_model save_safetensors overwrite_output_dir metric_for_best_model greater_is_better hub_strategy
            export_hf_on_finish""",
        LAUNCHING: "ddp_* local_rank ray_* resources_per_worker placement_strategy master_addr master_port use_cpu",
        GENERATING: """infer_* vllm_* sglang_* use_kv_cache use_cache do_sample temperature top_p top_k num_beams
            max_new_tokens repetition_penalty eval_num_beams predict_with_generate do_predict""",
    },
    no_equal={
        "neftune_noise_alpha": "it adds noise to the embeddings",
        "loraplus_lr_ratio": "it gives some weights another learning rate",
        "use_galore galore_* use_apollo apollo_* use_badam badam_*": "it trains with another optimizer",
        "use_adam_mini optim_args optim_target_modules": "it sets up another optimizer",
        "lr_scheduler_kwargs": "it reshapes the schedule",
        "pissa_* oft_* module_dropout create_new_adapter": "it builds another adapter",
        "use_llama_pro freeze_trainable_* freeze_extra_modules freeze_language_model": "it trains only some layers",
        "use_dft_loss use_asft_loss asft_alpha use_eaft_loss eaft_alpha label_smoothing_factor": "it changes the loss",
        "dpo_label_smoothing pref_bco_weight ld_alpha ref_model_quantization_bit": "it changes the preference loss",
        "ppo_* reward_model*": "it sets up PPO",
        "train_on_prompt": "it trains on the prompts too",
        "mask_history": "it trains on a chat's last answer only",
        "disable_shuffling": "it trains on the rows in the file's order",
        "mix_strategy interleave_probs": "it repeats or leaves out rows until a data set ends",
        "dataloader_drop_last": "it leaves rows out",
        "tokenized_path": "it saves tokens in place of training, or reads them in place of the rows",
        "tool_format": "it writes tools in LLaMA-Factory's own words",
        "split_special_tokens new_special_tokens_config init_special_tokens": "it changes tokens or their embeddings",
        "rope_scaling shift_attn mixture_of_depths": "it changes positions, attention or the layers",
        "image_min_pixels image_do_pan_and_scan crop_to_patches": "it prepares images in its own way",
        "kt_weight_path kt_non_expert_weight_path kt_use_lora_experts kt_lora_*": "it loads other weights for experts",
        "use_mca use_megatron_bridge use_hyper_parallel": "it hands the run to another trainer",
        "auto_find_batch_size": "it shrinks the batch until it fits",
        "resume_from_checkpoint": "it resumes from LLaMA-Factory's checkpoint",
        "export_dir export_size export_device export_legacy_format export_quantization_*": "it exports a model",
    },
    neutral={"mix_strategy": "concat", "image_min_pixels": 1024, "rope_scaling": "none"},
)
