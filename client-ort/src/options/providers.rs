//! The many ways to add an execution provider, each reduced to a name and options as text.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use ort_sys::{
    OrtAllocator, OrtCUDAProviderOptions, OrtCUDAProviderOptionsV2, OrtEnv, OrtEpDevice,
    OrtMIGraphXProviderOptions, OrtROCMProviderOptions, OrtSessionOptions, OrtStatusPtr,
    OrtTensorRTProviderOptions, OrtTensorRTProviderOptionsV2,
};

use super::SESSIONS;
use crate::status::{Result, catching};
use crate::{real, rules};

const SUFFIX: &str = "ExecutionProvider";
pub(super) const CPU: &str = "CPUExecutionProvider";

#[derive(Clone)]
pub struct Provider {
    pub(super) name: String,
    pub(super) options: BTreeMap<String, String>,
}

impl Provider {
    /// `name` may be short, as `WebGPU` is.
    pub fn new(name: &str, options: impl IntoIterator<Item = (String, String)>) -> Self {
        let name = format!("{}{SUFFIX}", name.trim_end_matches(SUFFIX));
        let known = rules::names("gpu_providers").find(|known| known.eq_ignore_ascii_case(&name));
        Self { name: known.map_or(name, Into::into), options: options.into_iter().collect() }
    }

    /// From the fields of a struct. Those that are 0 are left out.
    fn of_fields(name: &str, fields: &[(&str, usize)]) -> Self {
        let given = fields.iter().filter(|&&(_, value)| value != 0);
        Self::new(name, given.map(|(key, value)| (key.to_string(), value.to_string())))
    }

    /// All that this build has, in its order of preference.
    pub(super) fn available() -> Result<Vec<Self>> {
        let (mut names, mut count) = (null_mut(), 0);
        // SAFETY: the list has `count` C strings until it is released.
        unsafe {
            ort!(GetAvailableProviders(&mut names, &mut count))?;
            let listed = real::items(names, count as usize).iter();
            let providers = listed.map(|&name| Self::new(&real::text(name), [])).collect();
            ort!(ReleaseAvailableProviders(names, count)).map(|()| providers)
        }
    }
}

/// Once ONNX Runtime has accepted it. One whose options cannot be read keeps the model in process.
fn note(options: *mut OrtSessionOptions, provider: Result<Provider>) -> Result {
    SESSIONS.update(options.addr(), |asked| match provider {
        Ok(provider) => asked.providers.push(provider),
        Err(cause) => asked.set(&format!("a provider whose options it cannot read: {cause}"), 1),
    });
    Ok(())
}

unsafe fn pairs(
    keys: *const *const c_char,
    values: *const *const c_char,
    count: usize,
) -> Vec<(String, String)> {
    // SAFETY: both have `count` C strings.
    unsafe {
        let pairs = real::items(keys, count).iter().zip(real::items(values, count));
        pairs.map(|(&key, &value)| (real::text(key).into(), real::text(value).into())).collect()
    }
}

/// Those of an opaque struct's options that are not as in a new one.
unsafe fn changes<T>(
    name: &str,
    given: *const T,
    defaults: Result<real::Owned<T>>,
    as_text: unsafe extern "system" fn(
        *const T,
        *mut OrtAllocator,
        *mut *mut c_char,
    ) -> OrtStatusPtr,
) -> Result<Provider> {
    // SAFETY: both structs are live, and the text is ours to free.
    let read = |options| unsafe {
        let (allocator, mut text) = (get!(GetAllocatorWithDefaultOptions())?, null_mut());
        crate::status::check(as_text(options, allocator, &mut text))?;
        let pairs: Vec<_> = real::text(text).split(';').map(String::from).collect();
        ort!(AllocatorFree(allocator, text.cast())).map(|()| pairs)
    };
    let defaults = defaults?;
    let (given, defaults) = (read(given)?, read(defaults.as_ptr())?);
    let changed = given.iter().filter(|pair| !pair.is_empty() && !defaults.contains(pair));
    let changed = changed.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    Ok(Provider::new(name, changed.map(|(key, value)| (key.into(), value.into()))))
}

pub unsafe extern "system" fn by_name(
    options: *mut OrtSessionOptions,
    name: *const c_char,
    keys: *const *const c_char,
    values: *const *const c_char,
    count: usize,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(SessionOptionsAppendExecutionProvider(options, name, keys, values, count))?;
        note(options, Ok(Provider::new(&real::text(name), pairs(keys, values, count))))
    })
}

pub unsafe extern "system" fn by_device(
    options: *mut OrtSessionOptions,
    env: *mut OrtEnv,
    devices: *const *const OrtEpDevice,
    device_count: usize,
    keys: *const *const c_char,
    values: *const *const c_char,
    count: usize,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract. It succeeds only with one or more devices of one provider.
    catching(|| unsafe {
        ort!(SessionOptionsAppendExecutionProvider_V2(
            options,
            env,
            devices,
            device_count,
            keys,
            values,
            count
        ))?;
        let name = real::text(entry!(EpDevice_EpName)(*devices));
        note(options, Ok(Provider::new(&name, pairs(keys, values, count))))
    })
}

pub unsafe extern "system" fn cuda(
    options: *mut OrtSessionOptions,
    given: *const OrtCUDAProviderOptions,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract. The struct's other fields only tune.
    catching(|| unsafe {
        ort!(SessionOptionsAppendExecutionProvider_CUDA(options, given))?;
        let stream = stream((*given).has_user_compute_stream, (*given).user_compute_stream.addr());
        note(options, Ok(Provider::of_fields("CUDA", &[stream])))
    })
}

pub unsafe extern "system" fn rocm(
    options: *mut OrtSessionOptions,
    given: *const OrtROCMProviderOptions,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract. The struct's other fields only tune.
    catching(|| unsafe {
        ort!(SessionOptionsAppendExecutionProvider_ROCM(options, given))?;
        let stream = stream((*given).has_user_compute_stream, (*given).user_compute_stream.addr());
        note(options, Ok(Provider::of_fields("ROCM", &[stream])))
    })
}

pub unsafe extern "system" fn tensorrt(
    options: *mut OrtSessionOptions,
    given: *const OrtTensorRTProviderOptions,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract. The struct has not changed since release 1.8.
    catching(|| unsafe {
        ort!(SessionOptionsAppendExecutionProvider_TensorRT(options, given))?;
        let given = &*given;
        let fields = [
            stream(given.has_user_compute_stream, given.user_compute_stream.addr()),
            ("trt_fp16_enable", given.trt_fp16_enable as usize),
            ("trt_int8_enable", given.trt_int8_enable as usize),
            ("trt_dla_enable", given.trt_dla_enable as usize),
            ("trt_dump_subgraphs", given.trt_dump_subgraphs as usize),
            ("trt_engine_decryption_enable", given.trt_engine_decryption_enable as usize),
        ];
        note(options, Ok(Provider::of_fields("Tensorrt", &fields)))
    })
}

pub unsafe extern "system" fn migraphx(
    options: *mut OrtSessionOptions,
    given: *const OrtMIGraphXProviderOptions,
) -> OrtStatusPtr {
    // The struct differs between releases. It starts with the device, the switch for fp16, and one
    // or two switches for 8-bit types, whose order has changed.
    let leading = if real::VERSION.load(Ordering::Relaxed) >= 17 { 4 } else { 3 };
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(SessionOptionsAppendExecutionProvider_MIGraphX(options, given))?;
        let numbers = real::items(given.cast::<c_int>(), leading);
        let fields = [
            ("migraphx_fp16_enable", numbers[1] as usize),
            ("switch for int8 or fp8", numbers[2..].iter().any(|&it| it != 0).into()),
        ];
        note(options, Ok(Provider::of_fields("MIGraphX", &fields)))
    })
}

pub unsafe extern "system" fn cuda_v2(
    options: *mut OrtSessionOptions,
    given: *const OrtCUDAProviderOptionsV2,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(SessionOptionsAppendExecutionProvider_CUDA_V2(options, given))?;
        let defaults = create!(CreateCUDAProviderOptions(), ReleaseCUDAProviderOptions);
        note(options, changes("CUDA", given, defaults, entry!(GetCUDAProviderOptionsAsString)))
    })
}

pub unsafe extern "system" fn tensorrt_v2(
    options: *mut OrtSessionOptions,
    given: *const OrtTensorRTProviderOptionsV2,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    catching(|| unsafe {
        ort!(SessionOptionsAppendExecutionProvider_TensorRT_V2(options, given))?;
        let defaults = create!(CreateTensorRTProviderOptions(), ReleaseTensorRTProviderOptions);
        let as_text = entry!(GetTensorRTProviderOptionsAsString);
        note(options, changes("Tensorrt", given, defaults, as_text))
    })
}

fn stream(is_given: c_int, address: usize) -> (&'static str, usize) {
    ("user_compute_stream", if is_given == 0 { 0 } else { address })
}
