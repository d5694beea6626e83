//! GPUs and their memory, the same for HIP and CUDA. No driver is loaded until one is asked for.

mod allocation;
mod closing;
pub mod cuda;
mod dependents;
mod driver;
mod foreign;
pub mod hip;
pub(crate) mod pinning;
mod service;
mod stream;

use std::fmt;
use std::path::PathBuf;
use std::sync::OnceLock;

pub use self::allocation::Share;
pub use self::dependents::{Dependent, Dependents};
pub use self::driver::{Cause, Failure, IPC_HANDLE_BYTES, Outcome, Raw, pointer};
use self::driver::{Device, Opened};
pub use self::pinning::pinned_bytes;
pub use self::service::{Service, pending_releases, release, spawn};
pub use self::stream::Stream;
use crate::sync::Mutex;
use crate::{Error, Runs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Hip,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

#[derive(Debug)]
pub struct Description {
    pub api: Api,
    /// HIP's is ROCm's up to 7.14. ROCm 10.0 has HIP 7.15, and 10.1 has 7.16.
    pub runtime: Version,
    /// Its number in this process, which another may not share.
    pub ordinal: usize,
    /// In lower case: `0000:03:00.0`.
    pub pci: String,
    pub name: String,
    pub architecture: String,
    /// As HIP counts them. `None` under CUDA, where nothing depends on it.
    pub compute_units: Option<u32>,
    pub memory: usize,
    /// Whether it is part of the processor, and shares the host's memory.
    pub is_integrated: bool,
}

/// One GPU. It stays open for the rest of the process's life.
#[derive(Clone, Copy)]
pub struct Gpu(&'static Opened);

/// Keeps a GPU the calling thread's current one, and then restores the one before.
pub struct Current(Gpu, Option<Raw>, std::marker::PhantomData<*const ()>);

impl Api {
    pub fn name(self) -> &'static str {
        match self {
            Self::Hip => "hip",
            Self::Cuda => "cuda",
        }
    }

    /// At least one. A failure is not remembered.
    pub fn gpus(self) -> Result<&'static [Gpu], Error> {
        static OPENED: [OnceLock<Vec<Gpu>>; 2] = [const { OnceLock::new() }; 2];
        static OPENING: Mutex<()> = Mutex::new(());
        let (opened, _opening) = (&OPENED[self as usize], OPENING.lock());
        if let Some(gpus) = opened.get() {
            return Ok(gpus);
        }
        let (maker, devices) = match self {
            Self::Hip => ("AMD", hip::open()),
            Self::Cuda => ("NVIDIA", cuda::open()),
        };
        match devices.map_err(|reason| Error::NoGpu { maker, reason })? {
            devices if devices.is_empty() => {
                Err(Error::NoGpu { maker, reason: "the driver sees none".into() })
            }
            devices => Ok(opened.get_or_init(|| devices.leak().iter().map(Gpu).collect())),
        }
    }
}

impl Gpu {
    pub fn description(self) -> &'static Description {
        &self.0.0
    }

    pub fn enter(self) -> Result<Current, Error> {
        Ok(Current(self, service::watch(self.0.1.enter())?, std::marker::PhantomData))
    }

    pub fn free_memory(self) -> Result<usize, Error> {
        self.with(|device| device.free_memory())
    }

    /// Whether memory that is shared by descriptor stays taken after it is released.
    pub fn leaks_virtual_memory(self) -> bool {
        let Description { api, runtime, .. } = *self.description();
        api == Api::Hip && runtime < hip::FREES_VIRTUAL_MEMORY
    }

    /// Waits for the work in every stream that this process has on it, other libraries' too.
    pub fn wait_for_all(self) -> Result<(), Error> {
        self.with(|device| device.wait_for_all())
    }

    /// Makes driver calls with it current, and reports a fault to the [`Service`].
    pub fn call<T>(self, call: impl FnOnce() -> Outcome<T>) -> Result<T, Error> {
        let _current = self.enter()?;
        service::watch(call())
    }

    fn with<T>(self, call: impl FnOnce(&dyn Device) -> Outcome<T>) -> Result<T, Error> {
        self.call(|| call(&*self.0.1))
    }

    /// Makes a call that gives something back to the driver, in the background if there is one.
    fn release(self, call: impl FnOnce(&dyn Device) -> Outcome + Send + 'static) {
        release(move || drop(self.with(call)));
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(previous) = self.1 {
            // SAFETY: `enter` gave it, on this thread.
            unsafe { self.0.0.1.leave(previous) };
        }
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Gpu {}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Description { api, ordinal, pci, .. } = self.description();
        write!(f, "{}:{ordinal} ({pci})", api.name())
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

pub fn rocm_folder() -> PathBuf {
    std::env::var_os("ROCM_PATH")
        .filter(|path| !path.is_empty())
        .unwrap_or("/opt/rocm".into())
        .into()
}

/// A PCI address as [`Description::pci`] has it, from one with any case and width of domain, or
/// with none.
pub fn parse_pci(text: &str) -> Option<String> {
    let (rest, function) = text.trim().split_once('.')?;
    let hex = |digits: &str| u32::from_str_radix(digits, 16).ok();
    let (domain, bus, slot) = match rest.split(':').map(hex).collect::<Option<Vec<_>>>()?[..] {
        [bus, slot] => (0, bus, slot),
        [domain, bus, slot] => (domain, bus, slot),
        _ => return None,
    };
    Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{:x}", hex(function)?))
}

#[cfg(test)]
mod tests {
    use super::parse_pci;

    #[test]
    fn pci_addresses_as_each_tool_prints_them() {
        for text in ["0000:c3:00.0", "00000000:C3:00.0", "c3:00.0", " C3:0.0\n"] {
            assert_eq!(parse_pci(text).as_deref(), Some("0000:c3:00.0"));
        }
        for text in ["", "1", "hip:0", "c3:00", "0:0:0:0.0", "g3:00.0"] {
            assert_eq!(parse_pci(text), None);
        }
    }
}
