//! The table that programs get: each entry is replaced, watched or forwarded.

use std::mem::offset_of;
use std::sync::LazyLock;

use ort_sys::OrtApi;

use super::trampolines::{self, SLOTS};
use super::watch::Watch::{self, *};
use crate::options::{providers, run as run_options, session as session_options};
use crate::session::{create, describe};
use crate::{binding, run};

/// The entries of release 1.31. Any later one is [`Unknown`].
const KNOWN_SLOTS: usize = 428;

macro_rules! slot {
    ($name:ident) => {
        offset_of!(OrtApi, $name) / size_of::<usize>()
    };
}

/// `OrtApi` ends with release 1.22, the oldest that the daemon takes, so later slots are numbers.
const WATCHED: &[(usize, Watch)] = &[
    (slot!(SetOptimizedModelFilePath), Switch("optimized_model_filepath", 1)),
    (slot!(SetSessionExecutionMode), Number("execution_mode")),
    (slot!(EnableProfiling), Switch("enable_profiling", 1)),
    (slot!(DisableProfiling), Switch("enable_profiling", 0)),
    (slot!(EnableMemPattern), Switch("enable_mem_pattern", 1)),
    (slot!(DisableMemPattern), Switch("enable_mem_pattern", 0)),
    (slot!(EnableCpuMemArena), Switch("enable_cpu_mem_arena", 1)),
    (slot!(DisableCpuMemArena), Switch("enable_cpu_mem_arena", 0)),
    (slot!(SetSessionLogId), Switch("logid", 1)),
    (slot!(SetSessionLogVerbosityLevel), Number("log_verbosity_level")),
    (slot!(SetSessionLogSeverityLevel), Number("log_severity_level")),
    (slot!(SetSessionGraphOptimizationLevel), Number("graph_optimization_level")),
    (slot!(SetIntraOpNumThreads), Number("intra_op_num_threads")),
    (slot!(SetInterOpNumThreads), Number("inter_op_num_threads")),
    (slot!(DisablePerSessionThreads), Switch("use_per_session_threads", 0)),
    (slot!(SetDeterministicCompute), Flag("use_deterministic_compute")),
    (slot!(SetUserLoggingFunction), Switch("user_logging_function", 1)),
    (slot!(SessionOptionsSetCustomCreateThreadFn), Switch("custom_threads", 1)),
    (slot!(SessionOptionsSetCustomThreadCreationOptions), Switch("custom_threads", 1)),
    (slot!(SessionOptionsSetCustomJoinThreadFn), Switch("custom_threads", 1)),
    (slot!(SessionOptionsSetLoadCancellationFlag), Flag("set_load_cancellation_flag")),
    (slot!(SessionOptionsSetEpSelectionPolicy), Number("set_provider_selection_policy")),
    (slot!(SessionOptionsSetEpSelectionPolicyDelegate), Switch("a delegate for providers", 1)),
    (slot!(AddCustomOpDomain), Switch("custom operators", 1)),
    (slot!(EnableOrtCustomOps), Switch("custom operators", 1)),
    (slot!(RegisterCustomOpsLibrary), Switch("custom operators", 1)),
    (slot!(RegisterCustomOpsLibrary_V2), Switch("custom operators", 1)),
    (slot!(RegisterCustomOpsUsingFunction), Switch("custom operators", 1)),
    (slot!(AddFreeDimensionOverride), Switch("add_free_dimension_override_by_denotation", 1)),
    (slot!(AddFreeDimensionOverrideByName), Switch("add_free_dimension_override_by_name", 1)),
    (slot!(AddInitializer), Switch("add_initializer", 1)),
    (slot!(AddExternalInitializers), Switch("add_external_initializers", 1)),
    (slot!(AddExternalInitializersFromMemory), Switch("add_external_initializers", 1)),
    (slot!(SessionOptionsAppendExecutionProvider_OpenVINO), Switch("OpenVINO's options", 1)),
    (slot!(SessionOptionsAppendExecutionProvider_OpenVINO_V2), Switch("OpenVINO's options", 1)),
    (slot!(SessionOptionsAppendExecutionProvider_CANN), Switch("CANN's options", 1)),
    (slot!(SessionOptionsAppendExecutionProvider_Dnnl), Switch("Dnnl's options", 1)),
    (slot!(SessionOptionsAppendExecutionProvider_VitisAI), Switch("VitisAI's options", 1)),
    (424, Switch("SessionOptionsSetWeightlessSourceModelBuffer", 1)),
    (426, Switch("SessionOptionsSetEpContextDataReadFunc", 1)),
    (slot!(RunOptionsSetRunLogVerbosityLevel), RunOption("log_verbosity_level")),
    (slot!(RunOptionsSetRunLogSeverityLevel), RunOption("log_severity_level")),
    (slot!(RunOptionsSetRunTag), RunOption("logid")),
    (slot!(RunOptionsAddActiveLoraAdapter), RunOption("add_active_adapter")),
    (413, RunOption("RunOptionsSetSyncStream")),
    (415, RunOption("RunOptionsEnableProfiling")),
    (slot!(RunOptionsSetTerminate), Terminate(true)),
    (slot!(RunOptionsUnsetTerminate), Terminate(false)),
    (slot!(SetGlobalDenormalAsZero), Process("SetGlobalDenormalAsZero")),
    (422, Process("GetExperimentalFunction")),
    (slot!(RegisterExecutionProviderLibrary), Plugin),
    (slot!(SetEpDynamicOptions), Session("SetEpDynamicOptions")),
    (slot!(GetBoundOutputNames), Binding),
    (slot!(GetBoundOutputValues), Binding),
    (slot!(SynchronizeBoundOutputs), Binding),
];

/// Pairs of a slot and a function, which must have the type of that entry.
macro_rules! replacements {
    ($($name:ident: $function:path,)*) => {
        [$({
            let _ = |api: &mut OrtApi| api.$name = $function;
            (slot!($name), $function as *const () as usize)
        },)*]
    };
}

static TABLE: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let replaced = replacements! {
        CreateSessionOptions: session_options::create,
        CloneSessionOptions: session_options::clone,
        ReleaseSessionOptions: session_options::release,
        AddSessionConfigEntry: session_options::add_entry,
        GetTrainingApi: session_options::get_training_api,
        SessionOptionsAppendExecutionProvider: providers::by_name,
        SessionOptionsAppendExecutionProvider_V2: providers::by_device,
        SessionOptionsAppendExecutionProvider_CUDA: providers::cuda,
        SessionOptionsAppendExecutionProvider_CUDA_V2: providers::cuda_v2,
        SessionOptionsAppendExecutionProvider_MIGraphX: providers::migraphx,
        SessionOptionsAppendExecutionProvider_ROCM: providers::rocm,
        SessionOptionsAppendExecutionProvider_TensorRT: providers::tensorrt,
        SessionOptionsAppendExecutionProvider_TensorRT_V2: providers::tensorrt_v2,
        CreateRunOptions: run_options::create,
        ReleaseRunOptions: run_options::release,
        AddRunConfigEntry: run_options::add_entry,
        CreateSession: create::from_file,
        CreateSessionFromArray: create::from_bytes,
        CreateSessionWithPrepackedWeightsContainer: create::from_file_with_container,
        CreateSessionFromArrayWithPrepackedWeightsContainer: create::from_bytes_with_container,
        ReleaseSession: create::release,
        SessionGetInputCount: describe::input_count,
        SessionGetInputName: describe::input_name,
        SessionGetInputTypeInfo: describe::input_type,
        SessionGetOverridableInitializerCount: describe::overridable_count,
        SessionGetOverridableInitializerName: describe::overridable_name,
        SessionGetOverridableInitializerTypeInfo: describe::overridable_type,
        CreateAllocator: describe::create_allocator,
        Run: run::blocking,
        RunAsync: run::in_background,
        CreateIoBinding: binding::create,
        ReleaseIoBinding: binding::release,
        BindInput: binding::bind_input,
        BindOutput: binding::bind_output,
        BindOutputToDevice: binding::bind_output_to_device,
        ClearBoundInputs: binding::clear_inputs,
        ClearBoundOutputs: binding::clear_outputs,
        SynchronizeBoundInputs: binding::synchronize_inputs,
        RunWithBinding: binding::run,
    };
    let later = [
        // SessionGetMemoryInfoForInputs and SessionGetEpDeviceForInputs.
        (380, describe::for_each_input::<380> as *const () as usize),
        (382, describe::for_each_input::<382> as *const () as usize),
    ];
    let watched = WATCHED.iter().map(|&(slot, _)| slot).chain(KNOWN_SLOTS..SLOTS);
    let watched = watched.map(|slot| (slot, trampolines::watching(slot)));
    let mut table: Vec<_> = (0..SLOTS).map(trampolines::forwarding).collect();
    for (slot, address) in watched.chain(replaced).chain(later) {
        table[slot] = address;
    }
    table
});

pub fn ours() -> *const OrtApi {
    TABLE.as_ptr().cast()
}

pub fn watch_at(slot: usize) -> Watch {
    WATCHED.iter().find(|&&(watched, _)| watched == slot).map_or(Unknown, |&(_, watch)| watch)
}
