//! The provider's options, checked against the keys that the real one takes.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};

use ort_sys::{OrtAllocator, OrtCUDAProviderOptionsV2, OrtStatusPtr};

use crate::{REAL, Result, check, driver, failure, status};

const FLAGS: &str = "has_user_compute_stream do_copy_in_default_stream enable_cuda_graph \
    cudnn_conv_use_max_workspace cudnn_conv1d_pad_to_nc1d enable_cudnn tunable_op_enable \
    tunable_op_tuning_enable enable_skip_layer_norm_strict_mode prefer_nhwc \
    use_ep_level_unified_stream use_tf32 fuse_conv_bias";

const NUMBERS: &str = "device_id user_compute_stream gpu_mem_limit gpu_external_alloc \
    gpu_external_free gpu_external_empty_cache tunable_op_max_tuning_duration_ms sdpa_kernel";

#[derive(Clone, Default)]
pub struct Options(BTreeMap<String, String>);

impl Options {
    pub fn device(&self) -> c_int {
        self.number("device_id") as c_int
    }

    pub fn user_stream(&self) -> Option<usize> {
        Some(self.number("user_compute_stream")).filter(|&stream| stream != 0)
    }

    pub fn describe(&self) -> String {
        self.0.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
    }

    fn number(&self, key: &str) -> usize {
        self.0.get(key).map_or(0, |value| value.parse().unwrap())
    }

    fn new(entries: BTreeMap<String, String>) -> Result<Options> {
        let has = |list: &str, word: &str| list.split(' ').any(|known| known == word);
        for (key, value) in &entries {
            let is_valid = match key.as_str() {
                "arena_extend_strategy" => has("kNextPowerOfTwo kSameAsRequested", value),
                "cudnn_conv_algo_search" => has("EXHAUSTIVE HEURISTIC DEFAULT", value),
                key if has(FLAGS, key) => has("0 1 false true False True", value),
                key if has(NUMBERS, key) => value.parse::<usize>().is_ok(),
                _ => return Err(failure(format!("Unknown provider option: \"{key}\"."))),
            };
            if !is_valid {
                return Err(failure(format!("Failed to parse provider option \"{key}\": {value}")));
            }
        }
        let options = Options(entries);
        let device = options.number("device_id");
        if options.0.contains_key("device_id") && device >= driver::device_count()? {
            return Err(failure(format!("Invalid device ID: {device}")));
        }
        Ok(options)
    }
}

pub unsafe extern "system" fn create(out: *mut *mut OrtCUDAProviderOptionsV2) -> OrtStatusPtr {
    // SAFETY: it is the place for the result.
    unsafe { *out = Box::into_raw(Box::<Options>::default()).cast() };
    status(Ok(()))
}

/// Each call starts from the defaults, so it undoes the one before.
pub unsafe extern "system" fn update(
    options: *mut OrtCUDAProviderOptionsV2,
    keys: *const *const c_char,
    values: *const *const c_char,
    count: usize,
) -> OrtStatusPtr {
    // SAFETY: the options came from `create`, and both arrays hold `count` C strings.
    unsafe {
        let text = |texts: *const *const c_char, index| {
            CStr::from_ptr(*texts.add(index)).to_string_lossy().into_owned()
        };
        let entries = (0..count).map(|index| (text(keys, index), text(values, index)));
        status(Options::new(entries.collect()).map(|new| *options.cast() = new))
    }
}

/// The real one lists the defaults too.
pub unsafe extern "system" fn as_text(
    options: *const OrtCUDAProviderOptionsV2,
    allocator: *mut OrtAllocator,
    out: *mut *mut c_char,
) -> OrtStatusPtr {
    // SAFETY: the options came from `create`, and the block has room for the text.
    unsafe {
        let text = CString::new((*options.cast::<Options>()).describe().replace(' ', ";")).unwrap();
        let size = text.count_bytes() + 1;
        let block = check((REAL.AllocatorAlloc)(allocator, size, out.cast()));
        status(block.map(|()| text.as_ptr().copy_to(*out, size)))
    }
}

pub unsafe extern "system" fn release(options: *mut OrtCUDAProviderOptionsV2) {
    if !options.is_null() {
        // SAFETY: the options came from `create`.
        drop(unsafe { Box::from_raw(options.cast::<Options>()) });
    }
}
