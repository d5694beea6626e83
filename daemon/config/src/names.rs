//! What the name or the path of a model can say.

use std::path::Path;

/// The name under which one version of a model answers.
pub fn versioned(name: &str, version: u64) -> String {
    format!("{name}@{version}")
}

pub fn split_version(name: &str) -> Option<(&str, u64)> {
    let (model, version) = name.rsplit_once('@')?;
    Some((model, version.parse().ok()?))
}

pub fn without_version(name: &str) -> &str {
    split_version(name).map_or(name, |(plain, _)| plain)
}

/// The `NAME` of `builtin:NAME`.
pub fn builtin_name(path: &Path) -> Option<&str> {
    path.to_str()?.strip_prefix("builtin:")
}

pub fn is_builtin(path: &Path) -> bool {
    builtin_name(path).is_some()
}

pub fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}
