use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{io, path};

use litemap::LiteMap;
use pillion_protocol::{Body, Builder, Error, ErrorKind, Result, body, error};
use rustix::fs::{MemfdFlags, OFlags, memfd_create};

/// The settings of a model, under the names that `pillion.toml` uses.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    name: Option<String>,
    settings: LiteMap<String, String>,
    is_session: bool,
}

/// What a `Load` says, kept so that a later daemon can be told too.
pub(crate) struct ModelSource {
    pub path: String,
    file: Option<File>,
    pub name: Option<String>,
    settings: String,
    is_session: bool,
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Serves the model under this name, in place of any other. Without a name, it is shared with
    /// everyone who loads the same bytes with the same settings, and replaces nothing.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// For a load with no name that stands in for a session of ONNX Runtime. It may get a model that
    /// an operator has set up for this file, and otherwise its model goes soon after its last handle.
    /// [`ModelInfo::stands_for`](crate::ModelInfo::stands_for) then tells the file's content.
    pub fn for_session(self) -> Self {
        Self { is_session: true, ..self }
    }

    /// The most rows in one batch.
    pub fn max_batch(self, rows: u32) -> Self {
        self.set("max_batch", rows.to_string())
    }

    /// How long a request may wait for others while an engine is free. By default, batching
    /// tunes itself.
    pub fn max_wait(self, wait: Duration) -> Self {
        self.set("max_wait", format!("\"{}ns\"", wait.as_nanos()))
    }

    /// Keeps batches and their waits short enough for answers within this time.
    pub fn latency_target(self, target: Duration) -> Self {
        self.set("latency_target", format!("\"{}ns\"", target.as_nanos()))
    }

    /// How many batches can run at once.
    pub fn instances(self, count: u32) -> Self {
        self.set("instances", count.to_string())
    }

    /// The most threads that one run takes on the CPU. By default that is tuned.
    pub fn threads(self, count: u32) -> Self {
        self.set("threads", count.to_string())
    }

    /// Lets requests whose lengths along `axis` fall in the same bucket share a batch.
    pub fn pad(self, axis: usize, buckets: &[usize]) -> Self {
        self.set("pad.axis", axis.to_string()).set("pad.buckets", format!("{buckets:?}"))
    }

    /// The same along several axes, each with its buckets: `&[(2, &[320, 640]), (3, &[640])]`.
    /// It takes the place of [`LoadOptions::pad`]. For a fill, give the whole list to `set("pad", …)`.
    pub fn pad_axes(mut self, axes: &[(usize, &[usize])]) -> Self {
        self.settings.retain(|key, _| !matches!(&**key, "pad.axis" | "pad.buckets"));
        let table =
            |(axis, buckets): &(_, _)| format!("{{ axis = {axis}, buckets = {buckets:?} }}");
        self.set("pad", format!("[{}]", axes.iter().map(table).collect::<Vec<_>>().join(", ")))
    }

    /// Makes `input` state of a [`Sequence`](crate::Sequence): each request gets there what the one
    /// before it gave as `output`.
    pub fn state(self, input: &str, output: &str) -> Self {
        self.set(format!("state.{}", quoted(input)), quoted(output))
    }

    /// A sequence ends after this long without a request. The default is 10 minutes.
    pub fn sequence_timeout(self, timeout: Duration) -> Self {
        self.set("sequence_timeout", format!("\"{}ns\"", timeout.as_nanos()))
    }

    /// Any setting, with its value written as in TOML: `set("pad.fill", "1")`.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }

    pub(crate) fn source(&self, path: &Path) -> Result<Arc<ModelSource>> {
        let (path, file) = match path.to_str().filter(|path| path.starts_with("builtin:")) {
            Some(builtin) => (builtin.to_owned(), None),
            None => {
                let (path, file) = open(path)?;
                (path, Some(file))
            }
        };
        Ok(self.source_in(path, file))
    }

    pub(crate) fn source_of_bytes(
        &self,
        file_name: &str,
        bytes: &[u8],
    ) -> Result<Arc<ModelSource>> {
        let file = memfd_create("pillion-model", MemfdFlags::CLOEXEC)
            .map(File::from)
            .map_err(io::Error::from);
        let file = file.and_then(|mut file| file.write_all(bytes).map(|()| file));
        let file = file.map_err(|cause| error!(Overloaded, "no memory for the model: {cause}"))?;
        // No such folder can exist, so the daemon finds no file beside it.
        Ok(self.source_in(format!("/dev/null/{file_name}"), Some(file)))
    }

    fn source_in(&self, path: String, file: Option<File>) -> Arc<ModelSource> {
        let (name, settings) = (self.name.clone(), self.to_toml());
        Arc::new(ModelSource { path, file, name, settings, is_session: self.is_session })
    }

    pub(crate) fn to_toml(&self) -> String {
        self.settings.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
    }
}

impl ModelSource {
    pub fn of_pipeline(name: &str, definition: &str) -> Arc<Self> {
        let (path, name) = (pillion_protocol::PIPELINE.into(), Some(name.into()));
        Arc::new(Self { path, file: None, name, settings: definition.into(), is_session: false })
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// A repeat gives the fingerprint that its first load had, since the file may have changed. A
    /// model that has its name by now may be newer, and stays.
    pub fn encode(&self, builder: &mut Builder, repeat_of: Option<u64>) -> Body {
        body!(
            builder,
            Load,
            LoadArgs {
                path: Some(builder.create_string(&self.path)),
                name: self.name.as_ref().map(|name| builder.create_string(name)),
                settings: Some(builder.create_string(&self.settings)),
                if_absent: repeat_of.is_some() && self.name.is_some(),
                fingerprint: repeat_of.unwrap_or(0),
                session: self.is_session,
            }
        )
    }
}

/// As a string of TOML.
fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|character| match character {
        '"' | '\\' | '\0'..='\x1f' | '\x7f' => format!("\\u{:04x}", u32::from(character)),
        plain => plain.into(),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

fn open(path: &Path) -> Result<(String, File)> {
    let failed = |cause: io::Error| {
        let kind = match cause.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
            _ => ErrorKind::InvalidRequest,
        };
        Error::new(kind, format!("cannot open {path:?}: {cause}"))
    };
    // Opening a FIFO would block.
    let nonblocking = OFlags::NONBLOCK.bits() as i32;
    let file = File::options().read(true).custom_flags(nonblocking).open(path).map_err(failed)?;
    let absolute = path::absolute(path).map_err(failed)?.into_os_string().into_string();
    Ok((absolute.map_err(|_| error!(InvalidRequest, "the path {path:?} is not UTF-8"))?, file))
}
