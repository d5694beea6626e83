//! `pillion.toml`, and the model settings that it shares with `load`.

mod diagnose;
mod pad;
mod settings;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use bytesize::ByteSize;
use serde::Deserialize;
use toml::Spanned;

pub use self::settings::{Count, Settings};
use crate::engine::{Choice, Source};
use crate::gpus::Selector;

/// Raise it only together with a migration from every earlier one.
const FORMAT_VERSION: i64 = 1;
const FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "version")]
    _version: Option<i64>,
    pub socket: Option<PathBuf>,
    pub engine: Option<Choice>,
    pub threads: Option<Count<1024>>,
    pub devices: Option<Vec<Selector>>,
    pub cache_dir: Option<PathBuf>,
    #[serde(default, deserialize_with = "settings::size")]
    pub cache_size: Option<ByteSize>,
    #[serde(default, deserialize_with = "settings::size")]
    pub pinned_memory: Option<ByteSize>,
    #[serde(default)]
    pub pin_named: bool,
    #[serde(default)]
    pub models: BTreeMap<Spanned<String>, Settings>,
    /// Where each model's table is, for errors.
    #[serde(skip)]
    pub places: BTreeMap<String, String>,
}

/// Read first and alone, so that a newer file is refused as such and not for some new key.
#[derive(Deserialize)]
struct Version {
    version: Option<Spanned<i64>>,
}

impl Config {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {path:?}"))?;
        if bytes.len() as u64 > FILE_BYTES {
            bail!("{path:?} is larger than {FILE_BYTES} bytes");
        }
        let text = diagnose::decode(&bytes).with_context(|| format!("{}", path.display()))?;
        let mut config = Self::parse(&text).with_context(|| format!("{}", path.display()))?;

        let folder = std::path::absolute(path)?.parent().unwrap_or(Path::new("/")).to_owned();
        let paths = config.models.values_mut().filter_map(|settings| settings.path.as_mut());
        let paths = paths.filter(|path| !Source::is_builtin(path));
        for path in paths.chain(&mut config.socket).chain(&mut config.cache_dir) {
            *path = match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => folder.join(&path),
            };
        }
        let place = |name: &Spanned<String>| {
            (
                name.get_ref().clone(),
                format!("{}: line {}", path.display(), diagnose::line(&text, name.span().start)),
            )
        };
        config.places = config.models.keys().map(place).collect();
        Ok(config)
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let explain = |error| anyhow::Error::msg(diagnose::explain(text, &error, true));
        let Version { version } = toml::from_str(text).map_err(explain)?;
        if let Some(version) = version.filter(|version| *version.get_ref() != FORMAT_VERSION) {
            bail!(
                "line {}: this release reads format version {FORMAT_VERSION}, got {}; a newer one \
                 needs a newer pillion",
                diagnose::line(text, version.span().start),
                version.get_ref()
            );
        }
        toml::from_str(text).map_err(explain)
    }
}
