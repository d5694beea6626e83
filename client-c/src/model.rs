//! A model's description, with its text kept in C's form.

use std::ffi::{CString, c_char};
use std::ptr;

use pillion::TensorSpec;
use pillion::raw::error;

use crate::arguments::{Text, c_string, give, item, offer, text};
use crate::dtype::DTypeNumber;
use crate::handle::{free, get, pillion_model};
use crate::status::{guard, pillion_status};

pub struct Model {
    pub inner: pillion::Model,
    name: CString,
    engine: CString,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    metadata: Vec<(CString, CString)>,
}

/// An input or an output.
struct Port(CString, TensorSpec);

impl Model {
    pub fn new(inner: pillion::Model) -> Self {
        let info = inner.info();
        let port = |spec: &TensorSpec| Port(c_string(&spec.name), spec.clone());
        let entry = |(key, value): &(String, String)| (c_string(key), c_string(value));
        Self {
            name: c_string(&info.name),
            engine: c_string(&info.engine),
            inputs: info.inputs.iter().map(port).collect(),
            outputs: info.outputs.iter().map(port).collect(),
            metadata: info.metadata.iter().map(entry).collect(),
            inner,
        }
    }
}

impl Port {
    fn describe(
        &self,
        name: Option<&mut *const c_char>,
        dtype: Option<&mut DTypeNumber>,
        shape: Option<&mut *const i64>,
        rank: Option<&mut usize>,
    ) {
        let Self(own_name, spec) = self;
        offer(name, own_name.as_ptr());
        offer(dtype, DTypeNumber::of(spec.dtype));
        offer(shape, spec.shape.as_ref().map_or(ptr::null(), Vec::as_ptr));
        offer(rank, spec.shape.as_ref().map_or(0, Vec::len));
    }
}

/// Its name, its engine such as "migraphx", and the most rows in a batch (0 if not batched).
#[unsafe(no_mangle)]
pub extern "C" fn pillion_model_describe(
    model: Option<&pillion_model>,
    name: Option<&mut *const c_char>,
    engine: Option<&mut *const c_char>,
    max_batch: Option<&mut usize>,
) -> pillion_status {
    guard(|| {
        let model = get::<Model>(model)?;
        offer(name, model.name.as_ptr());
        offer(engine, model.engine.as_ptr());
        offer(max_batch, model.inner.info().max_batch.unwrap_or(0) as usize);
        Ok(())
    })
}

/// Whether a request gives any number of parts, and so needs pillion_request_stream.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_model_streams(
    model: Option<&pillion_model>,
    out: Option<&mut bool>,
) -> pillion_status {
    guard(|| give(out, || Ok(get::<Model>(model)?.inner.info().streams)))
}

/// How many inputs, outputs and keys of metadata it has.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_model_count(
    model: Option<&pillion_model>,
    inputs: Option<&mut usize>,
    outputs: Option<&mut usize>,
    keys: Option<&mut usize>,
) -> pillion_status {
    guard(|| {
        let model = get::<Model>(model)?;
        offer(inputs, model.inputs.len());
        offer(outputs, model.outputs.len());
        offer(keys, model.metadata.len());
        Ok(())
    })
}

/// One input. A free axis has length -1, and `shape` is NULL if the model does not fix the rank.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_model_input(
    model: Option<&pillion_model>,
    index: usize,
    name: Option<&mut *const c_char>,
    dtype: Option<&mut DTypeNumber>,
    shape: Option<&mut *const i64>,
    rank: Option<&mut usize>,
) -> pillion_status {
    guard(|| {
        item(&get::<Model>(model)?.inputs, index, "inputs")?.describe(name, dtype, shape, rank);
        Ok(())
    })
}

/// One output, described as an input is.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_model_output(
    model: Option<&pillion_model>,
    index: usize,
    name: Option<&mut *const c_char>,
    dtype: Option<&mut DTypeNumber>,
    shape: Option<&mut *const i64>,
    rank: Option<&mut usize>,
) -> pillion_status {
    guard(|| {
        item(&get::<Model>(model)?.outputs, index, "outputs")?.describe(name, dtype, shape, rank);
        Ok(())
    })
}

/// One key of its metadata.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_model_metadata_key(
    model: Option<&pillion_model>,
    index: usize,
    out: Option<&mut *const c_char>,
) -> pillion_status {
    guard(|| give(out, || Ok(item(&get::<Model>(model)?.metadata, index, "keys")?.0.as_ptr())))
}

/// What the model's author stored under `key`, such as labels.
#[unsafe(no_mangle)]
pub extern "C" fn pillion_model_metadata(
    model: Option<&pillion_model>,
    key: Option<&Text>,
    out: Option<&mut *const c_char>,
) -> pillion_status {
    guard(|| {
        let (model, key) = (get::<Model>(model)?, text(key, "key")?);
        let entry = model.metadata.iter().find(|entry| entry.0.as_bytes() == key.as_bytes());
        let missing = || error!(NotFound, "model {:?} has no metadata {key:?}", model.name);
        give(out, || Ok(entry.ok_or_else(missing)?.1.as_ptr()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn pillion_model_free(model: Option<Box<pillion_model>>) {
    free(model);
}
