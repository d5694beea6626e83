//! `[frigate]`: where Frigate's detectors connect, and what becomes of their models.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::bail;
use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de};

use super::gateway::Address;
use super::rules::UserRule;
use super::settings::Settings;
use super::values::{size, time, word};

/// Where Frigate looks, unless it is given an `endpoint`.
pub const FRIGATE_SOCKET: &str = "/tmp/cache/zmq_detector";
const UPLOAD_SIZE: ByteSize = ByteSize::mib(512);
/// That of an ONNX file.
const LARGEST_UPLOAD: ByteSize = ByteSize::gib(2);
/// Longer than Frigate takes to restart.
const UNLOAD_AFTER: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table with `address`")]
pub struct FrigateSettings {
    pub address: Option<FrigateAddress>,
    #[serde(deserialize_with = "size")]
    upload_size: Option<ByteSize>,
    #[serde(deserialize_with = "time")]
    unload_after: Option<Duration>,
    /// All who come over TCP count as one user.
    callers: UserRule,
    /// Of every model that is uploaded.
    pub settings: Settings,
}

/// As ZeroMQ writes it, or a port on loopback.
#[derive(Clone, Debug, PartialEq)]
pub enum FrigateAddress {
    Ipc(PathBuf),
    Tcp(SocketAddr),
}

impl FrigateSettings {
    pub fn upload_size(&self) -> ByteSize {
        self.upload_size.unwrap_or(UPLOAD_SIZE)
    }

    pub fn unload_after(&self) -> Duration {
        self.unload_after.unwrap_or(UNLOAD_AFTER)
    }

    /// An upload may be any model, so not even loopback gives that right unasked.
    pub fn rule_for_callers(&self) -> UserRule {
        let callers = self.callers.clone();
        let [load, unload] = [callers.load, callers.unload].map(|right| right.or(Some(false)));
        UserRule { load, unload, ..callers }
    }

    pub(super) fn path(&mut self) -> Option<&mut PathBuf> {
        if let Some(FrigateAddress::Ipc(path)) = &mut self.address { Some(path) } else { None }
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        if self.settings.path.is_some() {
            bail!("[frigate.settings] takes no `path`, since Frigate uploads its model");
        } else if self.upload_size() > LARGEST_UPLOAD {
            bail!("`upload_size` is at most {LARGEST_UPLOAD}, got {}", self.upload_size());
        }
        Ok(())
    }
}

impl FromStr for FrigateAddress {
    type Err = String;

    /// A bare path is refused, since after `--frigate` it is more likely a model's.
    fn from_str(text: &str) -> Result<Self, String> {
        let address = match text.strip_prefix("ipc://") {
            // An abstract socket has no mode to keep others out.
            Some(path) => {
                (!path.is_empty() && !path.starts_with('@')).then(|| Self::Ipc(path.into()))
            }
            None => {
                let address = text.strip_prefix("tcp://").unwrap_or(text).replace('*', "0.0.0.0");
                address.parse().ok().map(|Address(address)| Self::Tcp(address))
            }
        };
        address.ok_or_else(|| {
            format!(
                "expected \"ipc://PATH\", a port, or such as \"tcp://0.0.0.0:5555\", got {text:?}"
            )
        })
    }
}

impl<'de> Deserialize<'de> for FrigateAddress {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        word(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_read_as_zeromq_writes_it() {
        let tcp = |text: &str| Ok(FrigateAddress::Tcp(text.parse().unwrap()));
        assert_eq!("5555".parse(), tcp("127.0.0.1:5555"));
        assert_eq!("tcp://localhost:5555".parse(), tcp("127.0.0.1:5555"));
        assert_eq!("tcp://*:5555".parse(), tcp("0.0.0.0:5555"));
        assert_eq!("ipc:///run/a".parse(), Ok(FrigateAddress::Ipc("/run/a".into())));
        for wrong in ["models", "/models", "ipc://", "ipc://@a", "tcp://a:1", "udp://1"] {
            assert!(wrong.parse::<FrigateAddress>().is_err(), "{wrong}");
        }
    }
}
