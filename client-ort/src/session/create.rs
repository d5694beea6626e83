//! Makes a session: a shared one if that gives the same answers, and else ONNX Runtime's own.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use ort_sys::GraphOptimizationLevel::{ORT_DISABLE_ALL, ORT_ENABLE_BASIC};
use ort_sys::OrtLoggingLevel::{ORT_LOGGING_LEVEL_FATAL, ORT_LOGGING_LEVEL_WARNING};
use ort_sys::{OrtEnv, OrtPrepackedWeightsContainer, OrtSession, OrtSessionOptions, OrtStatusPtr};
use pillion::ModelInfo;
use pillion_memory::sync::Mutex;

use super::shared_model::SharedModel;
use super::skeleton::Skeleton;
use super::source::{Given, Source};
use super::{SHARED, Session};
use crate::options::Plan;
use crate::real::{self, Owned};
use crate::status::{Result, catching};
use crate::{rules, summary};

const OWN_SEED: &str =
    "it draws random numbers from a seed of its own, and other clients would draw too";

pub unsafe extern "system" fn from_file(
    env: *const OrtEnv,
    path: *const c_char,
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    unsafe { create(file(path), options, out, || ort!(CreateSession(env, path, options, out))) }
}

pub unsafe extern "system" fn from_bytes(
    env: *const OrtEnv,
    model: *const c_void,
    size: usize,
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    unsafe {
        let own = || ort!(CreateSessionFromArray(env, model, size, options, out));
        create(Given::Bytes(real::items(model.cast(), size)), options, out, own)
    }
}

/// The container only saves memory, and a shared model saves more.
pub unsafe extern "system" fn from_file_with_container(
    env: *const OrtEnv,
    path: *const c_char,
    options: *const OrtSessionOptions,
    container: *mut OrtPrepackedWeightsContainer,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    unsafe {
        create(file(path), options, out, || {
            ort!(CreateSessionWithPrepackedWeightsContainer(env, path, options, container, out))
        })
    }
}

pub unsafe extern "system" fn from_bytes_with_container(
    env: *const OrtEnv,
    model: *const c_void,
    size: usize,
    options: *const OrtSessionOptions,
    container: *mut OrtPrepackedWeightsContainer,
    out: *mut *mut OrtSession,
) -> OrtStatusPtr {
    // SAFETY: the entry's contract.
    unsafe {
        create(Given::Bytes(real::items(model.cast(), size)), options, out, || {
            ort!(CreateSessionFromArrayWithPrepackedWeightsContainer(
                env, model, size, options, container, out
            ))
        })
    }
}

pub unsafe extern "system" fn release(session: *mut OrtSession) {
    match SHARED.remove(session.addr()) {
        // A binding may keep the rest for longer.
        Some(shared) => shared.drop_model(),
        // SAFETY: the entry's contract.
        None => unsafe { entry!(ReleaseSession)(session) },
    }
}

unsafe fn file<'a>(path: *const c_char) -> Given<'a> {
    // SAFETY: it is null or a C string.
    let path = if path.is_null() { c"" } else { unsafe { CStr::from_ptr(path) } };
    Given::Path(Path::new(OsStr::from_bytes(path.to_bytes())))
}

/// `in_process` makes the call as the program did.
unsafe fn create(
    model: Given<'_>,
    options: *const OrtSessionOptions,
    out: *mut *mut OrtSession,
    in_process: impl FnOnce() -> Result,
) -> OrtStatusPtr {
    // SAFETY: the options are null or live.
    catching(|| match unsafe { share(model, options) } {
        Ok(session) => {
            let handle = session.skeleton.as_ptr();
            SHARED.insert(handle.addr(), Arc::new(session));
            summary::shared(&model.label());
            // SAFETY: it is the place for the result.
            unsafe { out.write(handle) };
            Ok(())
        }
        // A model that neither can open gives ONNX Runtime's own error, and needs no warning.
        Err(Obstacle(reason)) => {
            in_process().map(|()| summary::not_shared(&model.label(), &reason))
        }
    })
}

/// Why a model stays in process.
struct Obstacle(String);

impl<T: Display> From<T> for Obstacle {
    fn from(reason: T) -> Self {
        Self(reason.to_string())
    }
}

unsafe fn share(
    given: Given<'_>,
    options: *const OrtSessionOptions,
) -> std::result::Result<Session, Obstacle> {
    let Plan { settings, gpu, optimizes } = Plan::of(options)?;
    let source = Arc::new(Source::new(given)?);
    let skeleton = Skeleton::of(&source.map()?).ok_or("it is not in ONNX's format")?;
    // SAFETY: the caller's promise. A process has one environment, so this only counts a reference.
    let (env, options) = unsafe {
        let options = match options.is_null() {
            true => create!(CreateSessionOptions(), ReleaseSessionOptions),
            false => create!(CloneSessionOptions(options), ReleaseSessionOptions),
        };
        (create!(CreateEnv(ORT_LOGGING_LEVEL_WARNING, c"".as_ptr()), ReleaseEnv)?, options?)
    };
    let (handle, all_inputs) = open_skeleton(&env, &skeleton, optimizes).map_err(|cause| {
        format!("this program's ONNX Runtime cannot open it on the CPU without weights: {cause}")
    })?;

    let model = SharedModel::new(source.clone(), settings).map_err(|it| it.message().to_owned())?;
    let loaded = model.loaded();
    let info = loaded.model.info();
    let draws = info.properties.iter().find(|(key, _)| key == "draws").map(|(_, kind)| &**kind);
    if draws == Some("seeded") {
        return Err(OWN_SEED.into());
    } else if gpu.provider.is_some() && rules::get("gpu_engines").get(&info.engine).is_none() {
        return Err(on_cpu(info));
    } else if info.inputs.len() + skeleton.weights != all_inputs {
        return Err("the daemon's model has other inputs".into());
    }
    let scalars = info.inputs.iter().filter(|it| it.shape.as_ref().is_some_and(Vec::is_empty));
    let may_have_an_axis = |name: &str| {
        info.properties.iter().any(|(key, _)| key.strip_prefix("may_have_an_axis:") == Some(name))
    };
    Ok(Session {
        model: Mutex::new(Some(Arc::new(model))),
        source,
        gpu,
        expects_gpu: true.into(),
        draws: draws.is_some(),
        inputs: info.inputs.len(),
        lacks_overridable_weights: skeleton.lacks_overridable_weights,
        scalars: scalars.map(|input| (input.name.clone(), may_have_an_axis(&input.name))).collect(),
        skeleton: handle,
        copy: Mutex::default(),
        on_providers: Mutex::default(),
        options,
        env,
    })
}

fn on_cpu(info: &ModelInfo) -> Obstacle {
    let notes: String = info.notes.iter().map(|note| format!("; {note}")).collect();
    format!("it asks for a GPU, and the daemon has it on the CPU{notes}").into()
}

/// Gives its count of inputs too.
fn open_skeleton(
    env: &Owned<OrtEnv>,
    Skeleton { model, .. }: &Skeleton,
    optimizes: bool,
) -> Result<(Owned<OrtSession>, usize)> {
    // Folding constants can settle an output's shape, and higher levels only fuse.
    let level = if optimizes { ORT_ENABLE_BASIC } else { ORT_DISABLE_ALL };
    // SAFETY: each object is live, and the model's bytes are copied.
    unsafe {
        let owned = create!(CreateSessionOptions(), ReleaseSessionOptions)?;
        let options = owned.as_ptr();
        ort!(SetSessionGraphOptimizationLevel(options, level))?;
        ort!(SetIntraOpNumThreads(options, 1))?;
        ort!(SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL as _))?;
        let (env, bytes, size) = (env.as_ptr(), model.as_ptr().cast(), model.len());
        let session = create!(CreateSessionFromArray(env, bytes, size, options), ReleaseSession)?;
        get!(SessionGetInputCount(session.as_ptr())).map(|inputs| (session, inputs))
    }
}
