//! The gateway's settings in force, with the files that they name.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue, ORIGIN};
use pillion_config::{Config, diagnose};
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::fault::{Result, fault, refuse};
use crate::hosts::Hosts;

const BODY_BYTES: usize = 256 << 20;
const TOKEN_BYTES: u64 = 4096;

#[derive(Default)]
pub struct Policy {
    pub config: Arc<Config>,
    /// Hashes are compared in constant time.
    pub token: Option<blake3::Hash>,
    pub tls: Option<ServerConfig>,
    hosts: Hosts,
}

impl Policy {
    pub fn read(config: &Arc<Config>, is_on_loopback: bool) -> anyhow::Result<Self> {
        let settings = &config.gateway;
        let identity = settings.tls_certificate.as_ref().zip(settings.tls_key.as_ref());
        Ok(Self {
            config: config.clone(),
            token: settings.token_file.as_deref().map(token).transpose().context("`token_file`")?,
            tls: identity.map(|(certificate, key)| tls(certificate, key)).transpose()?,
            hosts: Hosts::new(&settings.hosts, is_on_loopback),
        })
    }

    /// As it is sent, and again once it is decompressed.
    pub fn body_bytes(&self) -> usize {
        self.config.gateway.body_size.map_or(BODY_BYTES, |size| size.0 as usize)
    }

    pub fn check_token(&self, headers: &HeaderMap) -> Result<()> {
        let sent = || {
            let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            scheme.eq_ignore_ascii_case("bearer").then(|| blake3::hash(token.trim().as_bytes()))
        };
        if self.token.is_some_and(|token| sent() != Some(token)) {
            refuse!(
                Unauthenticated,
                "expected the header `Authorization: Bearer TOKEN`, with this server's token"
            );
        }
        Ok(())
    }

    /// A web page has no token, and no certificate of ours has its name. Nor can it speak gRPC
    /// without TLS.
    pub fn check_host(&self, headers: &HeaderMap) -> Result<()> {
        let is_exposed = self.token.is_none() && self.tls.is_none();
        let is_foreign =
            |host: &&HeaderValue| !host.to_str().is_ok_and(|it| self.hosts.contains(it));
        let Some(host) = headers.get(HOST).filter(|_| is_exposed).filter(is_foreign) else {
            return Ok(());
        };
        Err(fault!(
            PermissionDenied,
            "the gateway does not answer to the host {host:?}; add that to `hosts` under [gateway], or set a `token_file`"
        ))
    }

    /// Any web page can have a browser post to loopback.
    pub fn check_origin(&self, headers: &HeaderMap) -> Result<()> {
        if self.token.is_none() && headers.contains_key(ORIGIN) {
            refuse!(
                PermissionDenied,
                "a web page may not load models or register memory, unless the gateway has a `token_file`"
            );
        }
        Ok(())
    }
}

fn token(file: &Path) -> anyhow::Result<blake3::Hash> {
    let text = diagnose::read(file, TOKEN_BYTES)?;
    let token = text.trim();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        bail!("{file:?} must hold one word of printable ASCII");
    }
    Ok(blake3::hash(token.as_bytes()))
}

fn tls(certificate: &Path, key: &Path) -> anyhow::Result<ServerConfig> {
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain: Vec<_> =
        chain.with_context(|| format!("`tls_certificate`: cannot read {certificate:?} as PEM"))?;
    let secret = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("`tls_key`: cannot read {key:?} as PEM"))?;
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, for which we would build AWS-LC"
    )]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, secret);
    config.with_context(|| format!("{certificate:?} and {key:?} are no certificate and its key"))
}
