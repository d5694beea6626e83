//! Triton's side of a model that it is loading.

use std::path::PathBuf;
use std::{ptr, slice};

use pillion::Result;
use pillion::raw::error;
use serde_json::Value;

use super::sys;

/// It lives only during `TRITONBACKEND_ModelInitialize`.
pub struct Model(pub(super) *mut sys::Model);

impl Model {
    pub fn name(&self) -> Result<String> {
        let mut name = ptr::null();
        // SAFETY: the model is live, and owns the string.
        unsafe { sys::ModelName(self.0, &mut name).map(|()| sys::string(name)) }
    }

    pub fn version_folder(&self) -> Result<PathBuf> {
        let (mut artifact_type, mut location, mut version) = (0, ptr::null(), 0);
        // SAFETY: the model is live, and owns the string.
        unsafe {
            sys::ModelRepository(self.0, &mut artifact_type, &mut location)?;
            sys::ModelVersion(self.0, &mut version)?;
            Ok(PathBuf::from(sys::string(location)).join(version.to_string()))
        }
    }

    /// What `--backend-config` gave, under `cmdline`.
    pub fn backend_config(&self) -> Result<Value> {
        let (mut backend, mut message) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the backend outlives its models, and owns the message.
        unsafe {
            sys::ModelBackend(self.0, &mut backend)?;
            sys::BackendConfig(backend, &mut message)?;
            parse(message)
        }
    }

    pub fn config(&self) -> Result<Value> {
        let mut message = ptr::null_mut();
        // SAFETY: the model is live, and the message is ours to delete.
        unsafe {
            sys::ModelConfig(self.0, sys::CONFIG_VERSION, &mut message)?;
            let config = parse(message);
            sys::MessageDelete(message).and(config)
        }
    }

    pub fn may_complete_config(&self) -> Result<bool> {
        let mut is_on = false;
        // SAFETY: the model is live.
        unsafe { sys::ModelAutoCompleteConfig(self.0, &mut is_on) }?;
        Ok(is_on)
    }

    pub fn set_config(&self, config: &Value) -> Result<()> {
        let (json, mut message) = (config.to_string(), ptr::null_mut());
        let (start, size) = (json.as_ptr().cast(), json.len());
        // SAFETY: the model is live, the text outlives the message, and that is ours to delete.
        unsafe {
            sys::MessageNewFromSerializedJson(&mut message, start, size)?;
            let set = sys::ModelSetConfig(self.0, sys::CONFIG_VERSION, message);
            sys::MessageDelete(message).and(set)
        }
    }
}

/// # Safety
/// `message` must be live.
unsafe fn parse(message: *mut sys::Message) -> Result<Value> {
    let (mut start, mut size) = (ptr::null(), 0);
    // SAFETY: the message owns its text.
    let json = unsafe {
        sys::MessageSerializeToJson(message, &mut start, &mut size)?;
        slice::from_raw_parts(start.cast(), size)
    };
    serde_json::from_slice(json)
        .map_err(|cause| error!(ModelError, "Triton's configuration is not JSON: {cause}"))
}
