use std::os::unix::fs::FileExt;

use tempfile::NamedTempFile;

/// A POSIX shared memory object, used through its file. It is removed when dropped.
pub struct NamedMemory(NamedTempFile);

impl NamedMemory {
    pub fn new(size: usize) -> Self {
        let memory = Self(NamedTempFile::with_prefix_in("pillion-test-", "/dev/shm").unwrap());
        memory.resize(size);
        memory
    }

    pub fn name(&self) -> String {
        format!("/{}", self.0.path().file_name().unwrap().display())
    }

    pub fn resize(&self, size: usize) {
        self.0.as_file().set_len(size as u64).unwrap();
    }

    pub fn write(&self, offset: usize, bytes: impl IntoIterator<Item: IntoIterator<Item = u8>>) {
        let bytes: Vec<u8> = bytes.into_iter().flatten().collect();
        self.0.as_file().write_all_at(&bytes, offset as u64).unwrap();
    }

    pub fn floats(&self, offset: usize, count: usize) -> Vec<f32> {
        let mut raw = vec![[0; 4]; count];
        self.0.as_file().read_exact_at(raw.as_flattened_mut(), offset as u64).unwrap();
        raw.into_iter().map(f32::from_le_bytes).collect()
    }
}
