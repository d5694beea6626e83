//! `pillion.toml`, and the model settings that it shares with `load`.
//!
//! It reads and checks text. It starts nothing, and knows of no running model.

mod choices;
pub mod diagnose;
mod frigate;
mod gateway;
mod names;
mod ownership;
mod pad;
mod pipeline;
mod preprocess;
mod provider;
mod rules;
mod selector;
mod settings;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use bytesize::ByteSize;
use serde::Deserialize;
use toml::Spanned;

pub use self::choices::{Choice, LogFormat, Precision};
pub use self::diagnose::FILE_BYTES;
pub use self::frigate::{FRIGATE_SOCKET, FrigateAddress, FrigateSettings};
pub use self::gateway::{Address, GatewaySettings, Port};
pub use self::names::{
    builtin_name, has_extension, is_builtin, split_version, versioned, without_version,
};
pub use self::pad::Pad;
pub use self::pipeline::{Definition, StepDefinition, Wiring};
pub use self::preprocess::Preprocess;
pub use self::provider::{OfferSettings, Program, START_TIMEOUT};
use self::rules::{ClientRule, Group, Quotas, SocketMode, User};
pub use self::rules::{Rules, UserRule};
pub use self::selector::Selector;
pub use self::settings::{RUN_TIMEOUT, Settings};
pub use self::values::{Count, LONGEST_WAIT, parse_time};

/// Raise it only together with a migration from every earlier one.
const FORMAT_VERSION: i64 = 1;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "version")]
    _version: Option<i64>,
    pub socket: Option<PathBuf>,
    pub socket_mode: Option<SocketMode>,
    pub socket_group: Option<Group>,
    pub engine: Option<Choice>,
    pub threads: Option<Count<1024>>,
    pub devices: Option<Vec<Selector>>,
    pub cache_dir: Option<PathBuf>,
    #[serde(deserialize_with = "values::size")]
    pub cache_size: Option<ByteSize>,
    #[serde(deserialize_with = "values::size")]
    pub pinned_memory: Option<ByteSize>,
    pub pin_named: bool,
    #[serde(deserialize_with = "values::time")]
    pub slice: Option<Duration>,
    #[serde(deserialize_with = "values::size")]
    pub model_memory: Option<ByteSize>,
    /// How long a model stays after its last session.
    #[serde(deserialize_with = "values::time")]
    pub session_linger: Option<Duration>,
    pub fast_lane: Option<bool>,
    pub metrics: Option<SocketAddr>,
    pub log_format: Option<LogFormat>,
    /// What runs the `model.py` files of repositories.
    pub python: Option<PathBuf>,
    /// For each model of a repository that enables one. Triton too needs both.
    #[serde(deserialize_with = "values::size")]
    pub response_cache: Option<ByteSize>,
    pub gateway: GatewaySettings,
    pub frigate: FrigateSettings,
    users: BTreeMap<User, UserRule>,
    groups: BTreeMap<Group, UserRule>,
    clients: BTreeMap<String, ClientRule>,
    quotas: Quotas,
    pub models: BTreeMap<Spanned<String>, Settings>,
    pub providers: BTreeMap<Spanned<String>, Program>,
    pub pipelines: BTreeMap<Spanned<String>, Definition>,
    /// The TOML that [`Definition::parse`] gives each pipeline from.
    #[serde(skip)]
    pub pipeline_texts: BTreeMap<String, String>,
    /// Where the file lies.
    #[serde(skip)]
    pub folder: PathBuf,
    /// Where each model's table is, for errors.
    #[serde(skip)]
    pub places: BTreeMap<String, String>,
    /// All of the file.
    #[serde(skip)]
    pub text: String,
}

/// Read first and alone, so that a newer file is refused as such and not for some new key.
#[derive(Deserialize)]
struct Version {
    version: Option<Spanned<i64>>,
}

#[derive(Deserialize)]
struct Tables {
    #[serde(default)]
    models: BTreeMap<String, toml::Table>,
    #[serde(default)]
    pipelines: BTreeMap<String, toml::Table>,
    #[serde(default)]
    frigate: toml::Table,
}

impl Config {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::of_file(path, &diagnose::read(path, FILE_BYTES)?)
    }

    /// For a file in the working folder that nobody has named.
    pub fn read_if_own(path: &Path) -> anyhow::Result<Self> {
        Self::of_file(path, &ownership::read_if_own(path)?)
    }

    /// `text` is what the file at `path` held.
    pub fn of_file(path: &Path, text: &str) -> anyhow::Result<Self> {
        let mut config = Self::parse(text).with_context(|| format!("{}", path.display()))?;

        let folder = std::path::absolute(path)?.parent().unwrap_or(Path::new("/")).to_owned();
        let paths = config.models.values_mut().filter_map(|settings| settings.path.as_mut());
        let paths = paths.filter(|path| !is_builtin(path));
        let python = config.python.iter_mut().filter(|program| program.components().count() > 1);
        let paths = paths.chain(python).chain(config.gateway.paths()).chain(config.frigate.path());
        for path in paths.chain(&mut config.socket).chain(&mut config.cache_dir) {
            *path = match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => folder.join(&path),
            };
        }
        for name in config.models.keys() {
            let line = diagnose::line(text, name.span().start);
            config
                .places
                .insert(name.get_ref().clone(), format!("{}: line {line}", path.display()));
        }
        Ok(Self { folder, ..config })
    }

    pub fn rules(&self) -> Rules {
        Rules {
            users: self.users.iter().map(|(user, rule)| (user.0, rule.clone())).collect(),
            groups: self.groups.iter().map(|(group, rule)| (group.0, rule.clone())).collect(),
            clients: self.clients.clone(),
            quotas: self.quotas.clone(),
        }
    }

    pub fn names_other_users(&self) -> bool {
        let own = [0, rustix::process::geteuid().as_raw()];
        !self.groups.is_empty()
            || self.users.keys().any(|user| user.0.is_none_or(|uid| !own.contains(&uid)))
    }

    pub fn changes_that_need_a_restart(
        &self,
        old: &Self,
    ) -> impl Iterator<Item = &'static str> + use<> {
        let changes = [
            ("socket", self.socket != old.socket),
            ("threads", self.threads != old.threads),
            ("devices", self.devices != old.devices),
            ("cache_dir", self.cache_dir != old.cache_dir),
            ("cache_size", self.cache_size != old.cache_size),
            ("pinned_memory", self.pinned_memory != old.pinned_memory),
            ("pin_named", self.pin_named != old.pin_named),
            ("metrics", self.metrics != old.metrics),
            ("gateway.http", self.gateway.http != old.gateway.http),
            ("gateway.grpc", self.gateway.grpc != old.gateway.grpc),
            ("frigate.address", self.frigate.address != old.frigate.address),
            ("log_format", self.log_format != old.log_format),
        ];
        changes.into_iter().filter_map(|(key, has_changed)| has_changed.then_some(key))
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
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
        let mut config: Self = toml::from_str(text).map_err(explain)?;
        let Tables { mut models, pipelines, frigate } = toml::from_str(text).map_err(explain)?;
        for (name, settings) in &mut config.models {
            let mut table = models.remove(name.get_ref()).unwrap_or_default();
            table.remove("path");
            settings.text = table.to_string();
        }
        let uploads = frigate.get("settings").and_then(toml::Value::as_table);
        config.frigate.settings.text = uploads.map(toml::Table::to_string).unwrap_or_default();
        config.frigate.check()?;
        config.check_names(text)?;
        config.gateway.check()?;
        let pipeline_texts = pipelines.into_iter().map(|(name, table)| (name, table.to_string()));
        Ok(Self { text: text.to_owned(), pipeline_texts: pipeline_texts.collect(), ..config })
    }

    /// Each name that a provider's table promises, with that table's name and its program.
    pub fn offers(&self) -> impl Iterator<Item = (String, &Spanned<String>, &Program)> {
        self.providers.iter().flat_map(|(table, program)| {
            program.offers(table.get_ref()).into_iter().map(move |name| (name, table, program))
        })
    }

    fn check_names(&self, text: &str) -> anyhow::Result<()> {
        let line = |name: &Spanned<String>| diagnose::line(text, name.span().start);
        let offered = self.offers().map(|(name, table, _)| (name, table));
        let pipelines = self.pipelines.keys().map(|name| (name.get_ref().clone(), name));
        for (at, (name, table)) in pipelines.chain(offered).enumerate() {
            let is_offer = at >= self.pipelines.len();
            let pipeline = self.pipelines.get_key_value(&*name).filter(|_| is_offer);
            let model = self.models.get_key_value(&*name).map(|(other, _)| other);
            if let Some(other) = model.or(pipeline.map(|(other, _)| other)) {
                bail!("line {}: the name {name:?} is taken in line {}", line(table), line(other));
            }
        }
        Ok(())
    }
}
