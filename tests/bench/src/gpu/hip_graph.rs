//! A HIP graph around a peer's run. It calls HIP itself, so that it shares no code with the daemon.

use std::ffi::{c_int, c_ulonglong, c_void};
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use libloading::Library;
use pillion_memory::device::Stream;

type Handle = *mut c_void;

const THREAD_LOCAL_MODE: c_int = 1;

pub struct Graph {
    executable: Handle,
    launch: unsafe extern "C" fn(Handle, Handle) -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
}

impl Graph {
    /// Records what `queue` adds to `stream`, whose GPU must be the current one.
    pub fn capture(stream: &Stream, queue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let soname = format!("libamdhip64.so.{}", stream.gpu().description().runtime.0);
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream keeps this library loaded, each signature is that of
        // hip_runtime_api.h, and each handle is live.
        unsafe {
            let hip = Library::new(soname)?;
            let begin: unsafe extern "C" fn(Handle, c_int) -> c_int =
                *hip.get("hipStreamBeginCapture")?;
            let end: unsafe extern "C" fn(Handle, *mut Handle) -> c_int =
                *hip.get("hipStreamEndCapture")?;
            let instantiate: unsafe extern "C" fn(*mut Handle, Handle, c_ulonglong) -> c_int =
                *hip.get("hipGraphInstantiateWithFlags")?;
            let discard: unsafe extern "C" fn(Handle) -> c_int = *hip.get("hipGraphDestroy")?;
            let (launch, destroy) = (*hip.get("hipGraphLaunch")?, *hip.get("hipGraphExecDestroy")?);

            check("beginning a capture", begin(stream.as_ptr(), THREAD_LOCAL_MODE))?;
            let queued = queue();
            check("ending the capture", end(stream.as_ptr(), &mut graph))?;
            let made = queued.and_then(|()| {
                check("instantiating the graph", instantiate(&mut executable, graph, 0))
            });
            discard(graph);
            made.map(|()| Self { executable, launch, destroy })
        }
    }

    /// # Safety
    /// The memory that the captured work used must live until the stream has been waited for.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live, and the caller promises the rest.
        check("launching the graph", unsafe { (self.launch)(self.executable, stream.as_ptr()) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is not launched again.
        unsafe { (self.destroy)(self.executable) };
    }
}

fn check(what: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, "{what} failed with HIP's error {status}");
    Ok(())
}
