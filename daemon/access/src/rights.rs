use std::time::{Duration, Instant};

use pillion_config::{Rules, UserRule, split_version};
use pillion_protocol::{Error, Result, error, fail};
use pillion_runtime::quota::Quota;
use pillion_scheduler::{Owner, Urgency};
use wildmatch::WildMatch;

use super::credentials::{Credentials, FRIGATE_USER, GATEWAY_USER};
use super::quarantine::QuarantineList;

/// What the rules come to for one client.
pub struct Rights {
    uid: u32,
    is_in_another_container: bool,
    /// `None` for all.
    models: Option<Vec<WildMatch>>,
    may_load: bool,
    pub may_unload: bool,
    pub sees_others: bool,
    max_priority: i32,
    /// With a connection of 0.
    pub owner: Owner,
    /// For its user, its container and its process.
    pub(super) quotas: [Quota; 3],
    quarantine: Option<Error>,
}

/// The tables that apply to one client.
struct Applying<'a> {
    user: Option<&'a UserRule>,
    groups: Vec<&'a UserRule>,
    others: Option<&'a UserRule>,
}

impl<'a> Applying<'a> {
    /// Its user's value, or else the most generous of its groups', or else that for all others.
    fn pick<T: Ord>(&self, key: impl Fn(&'a UserRule) -> Option<T>) -> Option<T> {
        let of_groups = || self.groups.iter().copied().filter_map(&key).max();
        self.user.and_then(&key).or_else(of_groups).or_else(|| self.others.and_then(&key))
    }

    fn models(&self) -> Option<Vec<WildMatch>> {
        let list = |rule: Option<&UserRule>| rule?.models.clone();
        let of_groups = self.groups.iter().filter_map(|rule| rule.models.clone());
        let patterns =
            list(self.user).or(of_groups.reduce(|a, b| [a, b].concat())).or(list(self.others));
        Some(patterns?.iter().map(|pattern| WildMatch::new(pattern)).collect())
    }
}

impl Rights {
    pub(super) fn new(
        rules: &Rules,
        quarantine: &QuarantineList,
        credentials: &Credentials,
        name: &str,
    ) -> Self {
        let is_operator = credentials.is_operator();
        let applying = Applying {
            user: rules.users.get(&Some(credentials.uid)),
            groups: credentials.gids.iter().filter_map(|gid| rules.groups.get(gid)).collect(),
            others: rules.users.get(&None).filter(|_| !is_operator),
        };
        let mut named: Vec<_> = rules
            .clients
            .iter()
            .filter(|(pattern, _)| WildMatch::new(pattern).matches(name))
            .collect();
        named.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.replace('*', "").len()));

        let users_cap = applying.pick(|rule| rule.max_priority).or((!is_operator).then_some(0));
        let clients_cap = named.iter().find_map(|(_, rule)| rule.max_priority);
        let weight = named.iter().find_map(|(_, rule)| rule.weight);
        let [user, container, process] = credentials.keys();
        let quota = |level: usize| {
            let general = rules.quotas.at(level);
            std::array::from_fn(|at| {
                applying.pick(|rule| rule.quotas.at(level)[at]).or(general[at])
            })
        };
        Self {
            uid: credentials.uid,
            is_in_another_container: credentials.is_in_another_container,
            models: applying.models(),
            may_load: applying.pick(|rule| rule.load).unwrap_or(is_operator),
            may_unload: applying.pick(|rule| rule.unload).unwrap_or(is_operator),
            sees_others: applying.pick(|rule| rule.see_others).unwrap_or(is_operator),
            max_priority: users_cap.into_iter().chain(clients_cap).min().unwrap_or(i32::MAX),
            owner: Owner {
                path: [user, container, process, 0],
                user_weight: applying
                    .pick(|rule| rule.weight)
                    .map_or(1.0, |weight| weight.0 as f64),
                weight: weight.map_or(1.0, |weight| weight.0 as f64),
                is_suspect: quarantine.suspects.contains(&process),
            },
            quotas: std::array::from_fn(quota),
            quarantine: quarantine
                .on_client(process)
                .map(|reason| error!(PermissionDenied, "{reason}")),
        }
    }

    /// Of a request of its own, with a timeout of 0 for none.
    pub fn urgency(&self, priority: i32, arrived: Instant, timeout_us: u64) -> Urgency {
        let timeout = Some(timeout_us).filter(|&micros| micros > 0).map(Duration::from_micros);
        let deadline = timeout.and_then(|timeout| arrived.checked_add(timeout));
        let priority = priority.min(self.max_priority);
        Urgency { owner: self.owner, priority, arrived, deadline, stream: None }
    }

    pub fn is_over_tcp(&self) -> bool {
        matches!(self.uid, GATEWAY_USER | FRIGATE_USER)
    }

    pub fn may_use(&self, model: &str) -> bool {
        let matches = |pattern: &WildMatch| {
            pattern.matches(model)
                || split_version(model).is_some_and(|(plain, _)| pattern.matches(plain))
        };
        self.models.as_ref().is_none_or(|patterns| patterns.iter().any(matches))
    }

    /// The error is the same whether there is such a model or not.
    pub fn check_use(&self, model: &str) -> Result<()> {
        self.check_quarantine()?;
        if !self.may_use(model) {
            let who = self.who();
            fail!(
                PermissionDenied,
                "{who} may not use a model called {model:?}; see its `models` in pillion.toml"
            );
        }
        Ok(())
    }

    pub fn check_load(&self) -> Result<()> {
        self.check_quarantine()?;
        if !self.may_load {
            let who = self.who();
            fail!(
                PermissionDenied,
                "{who} may not load models; that takes `load = true` in pillion.toml"
            );
        }
        Ok(())
    }

    /// For unloading or replacing a model that `loader` loaded, or else the daemon itself.
    pub fn check_unload(&self, model: &str, loader: Option<u32>) -> Result<()> {
        self.check_use(model)?;
        if !(self.may_unload || (self.may_load && loader == Some(self.uid))) {
            let who = self.who();
            fail!(
                PermissionDenied,
                "{who} may not unload or replace {model:?}; that takes `unload = true` in pillion.toml"
            );
        }
        Ok(())
    }

    fn who(&self) -> String {
        match self.uid {
            GATEWAY_USER => "[gateway.callers]".into(),
            FRIGATE_USER => "[frigate.callers]".into(),
            uid if self.is_in_another_container => format!("user {uid} in another container"),
            uid => format!("user {uid}"),
        }
    }

    fn check_quarantine(&self) -> Result<()> {
        self.quarantine.clone().map_or(Ok(()), Err)
    }
}
