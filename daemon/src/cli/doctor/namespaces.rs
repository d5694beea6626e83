//! What this process must have in common with a daemon for IPC handles and named regions to work.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::finding::{Finding, Subject};
use super::host::Host;
use super::ipc_mode::{self, IpcMode};
use super::probe::Release;

/// The kernel gives its first namespaces fixed numbers. The network's varies with its version.
const HOST_PID: &str = "pid:[4026531836]";
const HOST_IPC: &str = "ipc:[4026531839]";
const SUBJECT: Subject = Subject("namespaces");

/// A process as /proc shows it. `None` is what /proc does not let us read.
#[derive(Clone, Default)]
pub struct Namespaces {
    pid: Option<String>,
    network: Option<String>,
    ipc: Option<String>,
    /// The device number of its /dev/shm.
    shm: Option<u64>,
    pub ipc_setting: Option<Option<String>>,
}

impl Namespaces {
    /// `process` is a number or `self`.
    pub fn of(host: &Host, process: &str) -> Self {
        let path = |name: &str| host.path(&format!("/proc/{process}/{name}"));
        let link = |name| Some(fs::read_link(path(name)).ok()?.to_string_lossy().into_owned());
        let setting = |environment: Vec<u8>| {
            let environment = String::from_utf8_lossy(&environment);
            let mut values = environment.split('\0').filter_map(|entry| entry.split_once('='));
            values.find(|(name, _)| *name == ipc_mode::VARIABLE).map(|(_, value)| value.to_owned())
        };
        Self {
            pid: link("ns/pid"),
            network: link("ns/net"),
            ipc: link("ns/ipc"),
            shm: fs::metadata(path("root/dev/shm")).ok().map(|metadata| metadata.dev()),
            ipc_setting: fs::read(path("environ")).ok().map(setting),
        }
    }

    fn ipc_mode(&self, release: Option<Release>) -> Option<IpcMode> {
        Some(IpcMode::of(release?, self.ipc_setting.as_ref()?.as_deref()))
    }

    /// For want of a daemon to compare with.
    pub fn check_alone(&self, is_container: bool) -> Finding {
        let kinds = [("PID", &self.pid, HOST_PID), ("IPC", &self.ipc, HOST_IPC)];
        let own =
            kinds.iter().filter(|(_, ours, hosts)| ours.as_ref().is_some_and(|it| it != hosts));
        let own: Vec<_> = own.map(|(kind, ..)| *kind).collect();
        let place = if is_container { "in a container" } else { "not in a known container" };
        match own[..] {
            [] if self.pid.is_none() => SUBJECT.warning("cannot be read", "mount /proc"),
            [] => SUBJECT.ok(format!("{place}; the host's PID and IPC namespaces")),
            _ => SUBJECT.warning(
                format!(
                    "{place}; apart from the host in {}, so IPC handles or named regions may not reach a daemon outside",
                    own.join(" and ")
                ),
                "only if daemon and clients are in different containers: start them all with `--pid=host --network=host --ipc=host`",
            ),
        }
    }

    /// A daemon in a PID namespace that we cannot see into is `None`. `release` is our HIP's, and
    /// is taken to be the daemon's too.
    pub fn check_against(&self, daemon: Option<&Self>, release: Option<Release>) -> Vec<Finding> {
        let join = |flags: &str| {
            format!(
                "start both with `{flags}` (`container:NAME` serves as `host` does), or use sealed regions and memory from the daemon, which need nothing shared"
            )
        };
        let Some(daemon) = daemon else {
            let found = "the daemon is in another PID namespace, so IPC handles may fail";
            return vec![SUBJECT.warning(found, join("--pid=host --network=host --ipc=host"))];
        };
        if daemon.pid.is_none() {
            let fix = "run `pillion doctor` as the daemon's user";
            return vec![SUBJECT.warning("/proc does not show the daemon's", fix)];
        }
        let modes = self.ipc_mode(release).zip(daemon.ipc_mode(release));
        let needs_network = modes.is_some_and(|(_, theirs)| theirs == IpcMode::DmaBuf);
        let is_other_shm = self.shm.zip(daemon.shm).is_some_and(|(ours, theirs)| ours != theirs);
        let lacks_network = needs_network && self.network != daemon.network;
        let is_other_ipc = !is_other_shm && self.ipc != daemon.ipc;
        let mut findings = Vec::new();
        for (differs, what, flag) in [
            (self.pid != daemon.pid, "PID namespace, so IPC handles may fail", "--pid=host"),
            (
                lacks_network,
                "network namespace, so IPC handles fail in dma-buf mode",
                "--network=host",
            ),
            (is_other_shm, "/dev/shm, so named regions fail", "--ipc=host"),
            (is_other_ipc, "IPC namespace, so IPC handles may fail", "--ipc=host"),
        ] {
            let found = format!("the daemon has another {what}");
            findings.extend(differs.then(|| SUBJECT.warning(found, join(flag))));
        }
        if findings.is_empty() {
            findings.push(SUBJECT.ok(match self.network == daemon.network {
                true => "PID, network and IPC are the daemon's",
                false => "PID and IPC are the daemon's; the network is not, which only dma-buf mode needs",
            }));
        }
        findings.extend(modes.map(|(ours, theirs)| compare_modes(ours, theirs)));
        findings
    }
}

fn compare_modes(ours: IpcMode, theirs: IpcMode) -> Finding {
    let subject = Subject("daemon's IPC mode");
    if ours == theirs {
        return subject.ok(format!("{theirs}, as here"));
    }
    let found = format!("{theirs}, but {ours} here, so IPC handles fail");
    let (theirs, ours) = (theirs.setting(), ours.setting());
    subject.warning(found, format!("set {theirs} for clients, or restart the daemon with {ours}"))
}

#[cfg(test)]
mod tests {
    use super::super::finding::Level;
    use super::*;

    fn on_host() -> Namespaces {
        let [pid, network, ipc] = [HOST_PID, "net:[1]", HOST_IPC].map(|it| Some(it.to_owned()));
        Namespaces { pid, network, ipc, shm: Some(1), ipc_setting: Some(None) }
    }

    #[test]
    fn a_container_is_warned_of_only_with_namespaces_of_its_own() {
        on_host().check_alone(false).assert(Level::Ok, &["not in"]);
        on_host().check_alone(true).assert(Level::Ok, &["in a container"]);
        let apart = Namespaces { pid: Some("pid:[2]".into()), ..on_host() };
        apart.check_alone(true).assert(Level::Warning, &["in PID,", "--pid=host"]);
        Namespaces::default().check_alone(false).assert(Level::Warning, &["/proc"]);
    }

    #[test]
    fn each_difference_from_the_daemon_names_its_flag() {
        let other = || Some("other".to_owned());
        for (daemon, release, level, words) in [
            (on_host(), (7, 2), Level::Ok, "are the daemon's"),
            (Namespaces { pid: other(), ..on_host() }, (7, 2), Level::Warning, "`--pid=host`"),
            (
                Namespaces { network: other(), ..on_host() },
                (7, 2),
                Level::Warning,
                "`--network=host`",
            ),
            (Namespaces { network: other(), ..on_host() }, (7, 0), Level::Ok, "network is not"),
            (Namespaces { ipc: other(), ..on_host() }, (7, 2), Level::Warning, "`--ipc=host`"),
            (Namespaces { shm: Some(2), ..on_host() }, (7, 2), Level::Warning, "named regions"),
            (Namespaces::default(), (7, 2), Level::Warning, "the daemon's user"),
        ] {
            on_host().check_against(Some(&daemon), Some(release))[0].assert(level, &[words]);
        }
        on_host().check_against(None, None)[0].assert(Level::Warning, &["another PID namespace"]);
    }

    #[test]
    fn modes_are_compared_by_their_effect() {
        let (_folder, host) =
            Host::with_files(&[("/proc/7/environ", "A=b\0HSA_ENABLE_IPC_MODE_LEGACY=1\0")]);
        let daemon =
            Namespaces { ipc_setting: Namespaces::of(&host, "7").ipc_setting, ..on_host() };
        let modes = |release| on_host().check_against(Some(&daemon), Some(release)).remove(1);
        modes((7, 0)).assert(Level::Ok, &["legacy"]);
        modes((7, 2)).assert(Level::Warning, &["HSA_ENABLE_IPC_MODE_LEGACY=1 for clients"]);
    }
}
