//! The libraries that `sys/` binds, and what their headers call our items.

use std::fs;

use anyhow::Result;

pub struct Library {
    /// In `sys/`.
    pub folder: &'static str,
    pub header: &'static str,
    pub(crate) c_type: fn(&str) -> String,
    pub(crate) c_constant: fn(&str) -> String,
    pub(crate) c_function: fn(&str) -> String,
}

pub const LIBRARIES: [Library; 2] = [HIP, MIGRAPHX];

pub const HIP: Library = Library {
    folder: "hip-sys",
    header: "hip/hip_runtime_api.h",
    c_type: |name| match name {
        // It has no name in C.
        "AllocationFlags" => "typeof(((hipMemAllocationProp *)0)->allocFlags)".into(),
        _ => name.into(),
    },
    c_constant: str::to_owned,
    c_function: str::to_owned,
};

pub const MIGRAPHX: Library = Library {
    folder: "migraphx-sys",
    header: "migraphx/migraphx.h",
    c_type: |name| match name {
        "DataType" => "migraphx_shape_datatype_t".into(),
        _ => format!("migraphx{}", underscore_before_each_word(name)),
    },
    c_constant: |name| format!("migraphx_status_{}", name.to_lowercase()),
    c_function: |name| format!("migraphx_{name}"),
};

impl Library {
    pub fn source(&self) -> Result<String> {
        let folder = crate::repository().join("sys").join(self.folder);
        Ok(fs::read_to_string(folder.join("src/lib.rs"))?)
    }
}

fn underscore_before_each_word(camel_case: &str) -> String {
    let words = camel_case.chars().flat_map(|letter| {
        letter.is_uppercase().then_some('_').into_iter().chain(letter.to_lowercase())
    });
    words.collect()
}
