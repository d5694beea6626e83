"""The options of onnxruntime's that are known only to tune. No other is ever passed over."""

SESSION_OPTIONS = {
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"),
    *("execution_mode", "execution_order", "use_per_session_threads"),
    *("inter_op_num_threads", "intra_op_num_threads"),
    *("log_severity_level", "log_verbosity_level", "logid"),
    *("enable_profiling", "profile_file_prefix", "set_load_cancellation_flag"),
}
SESSION_ENTRIES = {
    *(
        f"session.{pool}.{key}"
        for pool in ("inter_op", "intra_op")
        for key in ("allow_spinning", "spin_backoff_max", "spin_duration_us")
    ),
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.intra_op_thread_affinities",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.use_memory_mapped_ort_model",
    "session.use_ort_model_bytes_directly",
    "session.use_ort_model_bytes_for_initializers",
}
DEFAULT_SESSION_ENTRIES = {
    ("session.disable_cpu_ep_fallback", "0"),
    ("session.load_model_format", "ONNX"),
    ("session.set_denormal_as_zero", "0"),
}
"""With these values, they ask for what a shared model does anyway."""

SESSION_KEYWORDS = {"enable_fallback"}

RUN_OPTIONS = {
    *("log_severity_level", "log_verbosity_level", "logid"),
    *("only_execute_path_to_fetches", "terminate"),
}
RUN_ENTRIES = {
    "disable_synchronize_execution_providers",
    "gpu_graph_id",
    "memory.enable_memory_arena_shrinkage",
}

PROVIDER_OPTIONS = {
    *("device_id", "has_user_compute_stream", "user_compute_stream"),
    *("do_copy_in_default_stream", "use_ep_level_unified_stream"),
    *("arena_extend_strategy", "gpu_mem_limit", "enable_cuda_graph"),
    *("gpu_external_alloc", "gpu_external_empty_cache", "gpu_external_free"),
    *("cudnn_conv_algo_search", "cudnn_conv_use_max_workspace", "cudnn_conv1d_pad_to_nc1d"),
    *("tunable_op_enable", "tunable_op_max_tuning_duration_ms", "tunable_op_tuning_enable"),
    *("miopen_conv_exhaustive_search", "miopen_conv_use_max_workspace"),
    *("migraphx_arena_extend_strategy", "migraphx_mem_limit"),
    *("migraphx_exhaustive_tune", "migraphx_model_cache_dir"),
    *("trt_engine_cache_enable", "trt_engine_cache_path", "trt_engine_cache_prefix"),
    *("trt_timing_cache_enable", "trt_timing_cache_path"),
    *("trt_cuda_graph_enable", "trt_max_workspace_size"),
}
PROVIDER_SWITCHES = {
    *("enable_skip_layer_norm_strict_mode", "fuse_conv_bias", "prefer_nhwc", "sdpa_kernel"),
    *("migraphx_bf16_enable", "migraphx_fp8_enable", "migraphx_int8_enable"),
    *("trt_bf16_enable", "trt_fp16_enable", "trt_int8_enable"),
}
"""These change answers, but are off by default, and may be given as off."""
