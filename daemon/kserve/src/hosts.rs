//! The names that a caller may address the gateway by. A web page can point a name of its own at
//! this machine, and its browser then lets it read every answer. Such a name is in public DNS.

use std::net::IpAddr;

use wildmatch::WildMatch;

/// Names that only a local network resolves end so, or have no dot.
const LOCAL_DOMAINS: [&str; 3] = ["*.local", "*.internal", "*.svc"];

#[derive(Default)]
pub struct Hosts {
    patterns: Vec<WildMatch>,
    is_on_loopback: bool,
}

impl Hosts {
    pub fn new(named: &[String], is_on_loopback: bool) -> Self {
        let own = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let local = LOCAL_DOMAINS.into_iter().filter(|_| !is_on_loopback);
        let all = ["*.localhost", own.trim()].into_iter().chain(named.iter().map(|it| name_in(it)));
        let patterns = all.chain(local).map(WildMatch::new_case_insensitive).collect();
        Self { patterns, is_on_loopback }
    }

    /// `host` is a header's value, which may have a port.
    pub fn contains(&self, host: &str) -> bool {
        let name = name_in(host);
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || (!self.is_on_loopback && !host.contains('.'))
            || self.patterns.iter().any(|pattern| pattern.matches(name))
    }
}

fn name_in(host: &str) -> &str {
    let parts =
        host.rsplit_once(':').filter(|(_, port)| port.bytes().all(|it| it.is_ascii_digit()));
    parts.map_or(host, |(name, _)| name).trim_end_matches('.')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_names_count_only_on_a_network_and_public_ones_only_when_named() {
        let named = ["*.example.org:8000".to_owned()];
        for (host, on_loopback, on_a_network) in [
            ("127.0.0.1:8000", true, true),
            ("[::1]", true, true),
            ("[::1]:8000", true, true),
            ("LocalHost.:8000", true, true),
            ("models.Example.org", true, true),
            ("inference:8000", false, true),
            ("pillion.default.svc.cluster.local:8000", false, true),
            ("example.com", false, false),
            ("com.", false, false),
            ("localhost.example.com", false, false),
            ("127.0.0.1.example.com:8000", false, false),
        ] {
            let found = [true, false].map(|it| Hosts::new(&named, it).contains(host));
            assert_eq!(found, [on_loopback, on_a_network], "{host}");
        }
    }
}
