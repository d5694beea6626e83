//! `[gateway]`, and the TCP ports that the daemon can listen on.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::bail;
use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::rules::UserRule;
use super::values::{size, word};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table with `http` or `grpc`")]
pub struct GatewaySettings {
    pub http: Option<Address>,
    pub grpc: Option<Address>,
    pub allow_client_shm: bool,
    /// Further names that callers know it by.
    pub hosts: Vec<String>,
    /// Where a worker's files may lie, beside the repositories.
    pub worker_folders: Vec<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    #[serde(deserialize_with = "size")]
    pub body_size: Option<ByteSize>,
    /// All of them count as one user.
    pub callers: UserRule,
}

/// `HOST:PORT`, or a port on loopback.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address(pub SocketAddr);

/// What a listening socket is for. Frigate's may be a Unix socket, and the others are TCP's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Port {
    Metrics,
    Http,
    Grpc,
    Frigate,
}

impl GatewaySettings {
    pub fn rule_for_callers(&self, is_on_loopback: bool) -> UserRule {
        let callers = self.callers.clone();
        UserRule {
            load: callers.load.or(Some(is_on_loopback)),
            unload: callers.unload.or(callers.load).or(Some(is_on_loopback)),
            max_priority: callers.max_priority.or(is_on_loopback.then_some(i32::MAX)),
            ..callers
        }
    }

    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let files = [&mut self.token_file, &mut self.tls_certificate, &mut self.tls_key];
        files.into_iter().flatten().chain(&mut self.worker_folders)
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        if self.tls_certificate.is_some() != self.tls_key.is_some() {
            bail!("[gateway] needs both of `tls_certificate` and `tls_key`, or neither");
        }
        Ok(())
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = text.strip_prefix("localhost:").unwrap_or(text).parse();
        let address = port.map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
        address.or_else(|_| text.parse()).map(Self).map_err(|_| {
            format!("expected a port, or an address such as \"0.0.0.0:8000\", got {text:?}")
        })
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        word(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn off_loopback_callers_have_only_the_rights_that_they_are_given() {
        let rule = |text, is_on_loopback| {
            let settings: GatewaySettings = toml::from_str(text).unwrap();
            let rule = settings.rule_for_callers(is_on_loopback);
            (rule.load, rule.unload, rule.max_priority)
        };
        assert_eq!(rule("", true), (Some(true), Some(true), Some(i32::MAX)));
        assert_eq!(rule("", false), (Some(false), Some(false), None));
        assert_eq!(rule("callers.load = true", false), (Some(true), Some(true), None));
    }

    #[test]
    fn an_address_is_on_loopback_unless_it_says_otherwise() {
        for (text, address) in [
            ("8000", "127.0.0.1:8000"),
            ("localhost:8000", "127.0.0.1:8000"),
            ("[::]:8000", "[::]:8000"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().0.to_string(), address);
        }
        assert!(":8000".parse::<Address>().is_err());
    }
}
