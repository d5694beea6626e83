//! The tables that say who may do what, and how much.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de};

use super::values::{Count, size, word};

pub type Weight = Count<10_000>;
type Amount = Option<Count<{ 1 << 30 }, 0>>;

#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// `None` is `"*"`.
    pub users: BTreeMap<Option<u32>, UserRule>,
    pub groups: BTreeMap<u32, UserRule>,
    pub clients: BTreeMap<String, ClientRule>,
    pub quotas: Quotas,
}

/// One `[users.NAME]` or `[groups.NAME]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of rights")]
pub struct UserRule {
    pub models: Option<Vec<String>>,
    pub load: Option<bool>,
    pub unload: Option<bool>,
    pub see_others: Option<bool>,
    pub weight: Option<Weight>,
    pub max_priority: Option<i32>,
    pub quotas: Quotas,
}

/// One `[clients.NAME]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table with `weight` or `max_priority`")]
pub struct ClientRule {
    pub weight: Option<Weight>,
    pub max_priority: Option<i32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the tables `user`, `container` and `process`")]
pub struct Quotas {
    user: Limits,
    container: Limits,
    process: Limits,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of quotas")]
struct Limits {
    requests: Amount,
    connections: Amount,
    regions: Amount,
    #[serde(deserialize_with = "size")]
    mapped_bytes: Option<ByteSize>,
    #[serde(deserialize_with = "size")]
    pinned_bytes: Option<ByteSize>,
    #[serde(deserialize_with = "size")]
    device_bytes: Option<ByteSize>,
    #[serde(deserialize_with = "size")]
    held_bytes: Option<ByteSize>,
    models: Amount,
    loads: Amount,
}

/// A name or a number. `None` is `"*"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct User(pub Option<u32>);

/// A name or a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group(pub u32);

/// Permission bits, such as `"660"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SocketMode(pub u32);

impl Quotas {
    /// Those of a user, a container or a process, in the order of `quota::Resource`.
    pub fn at(&self, level: usize) -> [Option<usize>; 9] {
        let limits = [&self.user, &self.container, &self.process][level];
        let count = |count: Amount| count.map(|count| count.0);
        let bytes = |size: Option<ByteSize>| size.map(|size| size.0 as usize);
        [
            count(limits.requests),
            count(limits.connections),
            count(limits.regions),
            bytes(limits.mapped_bytes),
            bytes(limits.pinned_bytes),
            bytes(limits.device_bytes),
            bytes(limits.held_bytes),
            count(limits.models),
            count(limits.loads),
        ]
    }
}

impl<'de> Deserialize<'de> for User {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = word(deserializer)?;
        let find = || Some(uzers::get_user_by_name(&name)?.uid());
        (name != "*").then(|| id("user", &name, find)).transpose().map(Self)
    }
}

impl<'de> Deserialize<'de> for Group {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = word(deserializer)?;
        id("group", &name, || Some(uzers::get_group_by_name(&name)?.gid())).map(Self)
    }
}

fn id<E: de::Error>(kind: &str, name: &str, find: impl FnOnce() -> Option<u32>) -> Result<u32, E> {
    let unknown = || E::custom(format!("no {kind} is called {name:?} here; give its number"));
    name.parse().ok().or_else(find).ok_or_else(unknown)
}

impl<'de> Deserialize<'de> for SocketMode {
    /// A bare number is refused, since 660 and 0o660 cannot be told from 0o1224 and 432.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(deserializer)?;
        let digits = value.as_str().map(|text| text.trim().trim_start_matches("0o"));
        let mode = digits.and_then(|digits| u32::from_str_radix(digits, 8).ok());
        mode.filter(|mode| (0o600..=0o777).contains(mode)).map(Self).ok_or_else(|| {
            de::Error::custom(
                "expected a mode in quotes that lets the owner read and write, such as \"660\"",
            )
        })
    }
}
