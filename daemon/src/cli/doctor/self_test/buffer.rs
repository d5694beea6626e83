//! Room for one row, in each kind of region.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail, ensure};
use pillion::{Client, DType, Device, DeviceBuffer, Region, View};
use pillion_memory::device::{Gpu, Share, Stream};
use pillion_memory::{Runs, Span};
use tempfile::NamedTempFile;

use super::model::{ROW_BYTES, WIDTH};

/// A row never starts its memory, so that a lost offset shows as a wrong answer.
const OFFSET: usize = 4096 + 512;
const SIZE: usize = OFFSET + ROW_BYTES;

#[derive(Clone, Copy)]
pub enum Kind {
    Sealed,
    Named,
    IpcHandle,
    Descriptor,
    Allocated,
}

pub struct Buffer {
    // Dropped first, so that the daemon is told before the memory goes.
    pub view: View,
    memory: Memory,
}

enum Memory {
    /// Through the file, a full /dev/shm is an error and not a signal.
    Host(File),
    Device(Gpu, Span),
    Allocated(DeviceBuffer),
}

impl Buffer {
    pub fn new(kind: Kind, client: &Client, gpu: Gpu, device: &Device) -> Result<Self> {
        let whole = |region: Region, memory| {
            Ok(Self { view: region.view(0, DType::Float32, &[1, WIDTH])?, memory })
        };
        match kind {
            Kind::Sealed => {
                let (file, _) = pillion_memory::Region::create(SIZE)?;
                whole(client.register_memfd(&file, OFFSET, ROW_BYTES)?, Memory::Host(file.into()))
            }
            Kind::Named => {
                let file = NamedTempFile::with_prefix_in("pillion-doctor-", "/dev/shm")?;
                file.as_file().write_all_at(&[0; SIZE], 0)?;
                let name = file.path().file_name().unwrap_or_default().to_string_lossy();
                let region = client.register_named(&format!("/{name}"), OFFSET, ROW_BYTES)?;
                // The name goes now, so that a crash leaves nothing behind.
                whole(region, Memory::Host(file.into_file()))
            }
            Kind::IpcHandle => {
                let row = gpu.allocate(SIZE)?.slice(OFFSET, ROW_BYTES)?;
                let region = client.register_device(device, row.as_ptr().cast(), ROW_BYTES)?;
                whole(region, Memory::Device(gpu, row))
            }
            Kind::Descriptor => {
                let (span, Share::Descriptor { file, size }) = gpu.allocate_by_descriptor(SIZE)?
                else {
                    bail!("the driver gave no descriptor");
                };
                let region = client.register_device_fd(device, file, size, OFFSET, ROW_BYTES)?;
                whole(region, Memory::Device(gpu, span.slice(OFFSET, ROW_BYTES)?))
            }
            Kind::Allocated => {
                let buffer = client.allocate_on(device, SIZE)?;
                ensure!(buffer.read(0, SIZE)? == [0; SIZE], "it does not start as zeros");
                let view = buffer.view(OFFSET, DType::Float32, &[1, WIDTH])?;
                Ok(Self { view, memory: Memory::Allocated(buffer) })
            }
        }
    }

    pub fn write(&self, row: &[u8]) -> Result<()> {
        match &self.memory {
            Memory::Host(file) => file.write_all_at(row, OFFSET as u64)?,
            Memory::Allocated(buffer) => buffer.write(OFFSET, row)?,
            Memory::Device(gpu, _) => {
                let mut stream = Stream::new(*gpu)?;
                self.write_behind(&mut stream, &pinned(*gpu, row)?)?;
                stream.wait()?;
            }
        }
        Ok(())
    }

    /// Queues the write, for a buffer in this process's own device memory.
    pub fn write_behind(&self, stream: &mut Stream, row: &Span) -> Result<()> {
        let Memory::Device(_, span) = &self.memory else { bail!("expected device memory") };
        Ok(stream.copy(span, row, Runs::one(0, 0, ROW_BYTES))?)
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        let mut row = vec![0; ROW_BYTES];
        match &self.memory {
            Memory::Host(file) => file.read_exact_at(&mut row, OFFSET as u64)?,
            Memory::Allocated(buffer) => row = buffer.read(OFFSET, ROW_BYTES)?,
            Memory::Device(gpu, span) => {
                let (mut stream, staged) = (Stream::new(*gpu)?, pinned(*gpu, &row)?);
                stream.copy(&staged, span, Runs::one(0, 0, ROW_BYTES))?;
                stream.wait()?;
                row = staged.to_vec();
            }
        }
        Ok(row)
    }
}

/// A copy that a stream can use without blocking its caller.
pub fn pinned(gpu: Gpu, bytes: &[u8]) -> Result<Span> {
    let span = gpu.allocate_pinned(bytes.len())?;
    span.write(0, bytes)?;
    Ok(span)
}
