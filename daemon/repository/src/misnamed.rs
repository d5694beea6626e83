//! Finds the files that were meant as a model's configuration, but are not read as one.

use std::path::Path;

use super::folders;
use super::listing::Listing;

const USUAL: &str = "config.pbtxt";
/// Of both servers' formats, as people and tools shorten them.
const EXTENSIONS: [&str; 6] = ["pbtx", "pbtext", "txtpb", "prototxt", "textproto", "toml"];

/// `read` is the file that is read. With none, the model would be served with no configuration.
pub(super) fn validate(listing: &mut Listing, read: Option<&Path>) {
    let folder = listing.folder().to_owned();
    let versions = folders::versions(&folder).into_iter().map(|it| folder.join(it.to_string()));
    // A version's folder holds the model's own files, of any name.
    let nested = versions.flat_map(|it| folders::children(&it)).filter(|it| is_tritons_config(it));
    for file in folders::children(&folder).into_iter().chain(nested) {
        let name = file.strip_prefix(&folder).unwrap_or(&file);
        match (read, is_like_a_config(&file)) {
            (Some(read), true) if read != file => listing.warn(format!(
                "{name:?} is not read; its configuration is {:?}",
                read.file_name().unwrap_or_default()
            )),
            (None, true) => listing.refuse(format!(
                "{name:?} is not read, since a configuration is a file called {USUAL} or \
                 config.toml in {folder:?}; make it that, or remove it"
            )),
            (None, false) if lower_name(&file).contains(".pbtx") => {
                listing.warn(format!("{name:?} is not read, and the model has no {USUAL}"))
            }
            _ => {}
        }
    }
}

/// Under any spelling.
pub fn is_tritons_config(file: &Path) -> bool {
    is_like_a_config(file) && lower_name(file).contains("pbtx")
}

fn is_like_a_config(file: &Path) -> bool {
    let name = lower_name(file);
    let is_bare = ["config", "config.txt", "config.pb"].contains(&&*name) && !file.is_dir();
    let has_extension = EXTENSIONS.iter().any(|extension| name.contains(extension));
    is_bare
        || (name.contains("config") && has_extension)
        || strsim::damerau_levenshtein(&name, USUAL) <= 2
}

fn lower_name(file: &Path) -> String {
    file.file_name().unwrap_or_default().to_string_lossy().trim().to_lowercase()
}
