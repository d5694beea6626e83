//! One model's folder in a Triton repository.

use std::path::PathBuf;

use pillion_config::{diagnose, versioned};

use super::entry::{Entry, Scope};
use super::listing::Listing;
use super::platform::Platform;
use super::{ensemble, fields, folders, ports, sequences, tuning};
use crate::proto::version_policy::{Choice, Latest};
use crate::proto::{self, ModelConfig, VersionPolicy};

const LABEL_BYTES: u64 = 16 << 20;

pub(super) fn parse(text: &str) -> Result<ModelConfig, String> {
    for (line, number) in text.lines().zip(1..) {
        let code = line.split('#').next().unwrap_or_default();
        if let Some((name, _)) = code.split_once("${").and_then(|(_, rest)| rest.split_once('}')) {
            return Err(format!(
                "config.pbtxt: line {number}: this is a template, with `${{{name}}}` left in; fill \
                 it in first"
            ));
        }
    }
    proto::from_text(text).map_err(|reason| format!("config.pbtxt: {reason}"))
}

/// The highest version comes first, under the model's plain name.
pub(super) fn read(bare: &Listing, config: ModelConfig, scope: Scope) -> Vec<Entry> {
    let mut listing = Listing { config, ..bare.clone() };
    let (folder, found) = (bare.folder(), folders::versions(bare.folder()));
    let newest = folder.join(found.last().unwrap_or(&1).to_string());
    let platform = Platform::of(&listing.config, &newest).map_err(|it| listing.refuse(it)).ok();
    platform.inspect(|platform| platform.name_in(&mut listing.config));
    validate(&mut listing);
    complete(&mut listing, scope);
    let Some(platform) = platform else {
        return vec![Entry::new(listing, folder.into(), toml::Table::new())];
    };
    let table = match platform {
        Platform::Ensemble => ensemble::definition(&mut listing),
        _ => tuning::settings(&mut listing, platform),
    };
    if scope.is_config_only {
        let path = platform.file(&listing.config, &newest).unwrap_or_default();
        return vec![Entry::new(listing, path, table)];
    }
    read_labels(&mut listing);
    sequences::read_initial_state(&mut listing);
    let found = if found.is_empty() && !platform.has_a_file() { vec![1] } else { found };
    let served = served_versions(&mut listing, found);
    let entry = |(at, &version): (usize, &u64)| {
        let mut listing = Listing { version, ..listing.clone() };
        let path = platform.file(&listing.config, &folder.join(version.to_string()));
        let path = path.map_err(|reason| listing.refuse(reason)).unwrap_or_default();
        let name = if at == 0 { listing.name.clone() } else { versioned(&listing.name, version) };
        Entry { name, path, table: table.clone(), listing }
    };
    match &served[..] {
        [] => vec![Entry::new(listing, PathBuf::new(), table)],
        _ => served.iter().rev().enumerate().map(entry).collect(),
    }
}

/// Notes what in its configuration is ignored or refused, whatever runs it.
pub fn validate(listing: &mut Listing) {
    fields::validate(listing);
    ports::faults(&listing.config).into_iter().for_each(|fault| listing.refuse(fault));
    if let Err(error) = sequences::Rules::of(&listing.config) {
        listing.refuse(error.message());
    }
}

fn complete(listing: &mut Listing, scope: Scope) {
    let written = std::mem::take(&mut listing.config.name);
    if scope.is_config_only && !written.is_empty() {
        listing.name = written;
    } else if ![&listing.name, ""].contains(&&*written) {
        listing.warn(format!("`name` is {written:?}, but it is served under its folder's name"));
    }
    listing.config.name = listing.name.clone();
    let policy = listing.config.version_policy.get_or_insert(VersionPolicy::default());
    policy.choice.get_or_insert(Choice::Latest(Latest { num_versions: 1 }));
}

fn served_versions(listing: &mut Listing, mut found: Vec<u64>) -> Vec<u64> {
    if found.is_empty() {
        let first = listing.folder().join("1");
        listing.refuse(format!("it has no version; put its file in {first:?}"));
        return found;
    }
    match listing.config.version_policy.clone().and_then(|policy| policy.choice) {
        Some(Choice::Latest(Latest { num_versions })) => {
            found.drain(..found.len().saturating_sub(num_versions as usize));
        }
        Some(Choice::Specific(wanted)) => {
            found.retain(|&version| wanted.versions.contains(&version.cast_signed()));
            let missing = wanted.versions.iter().filter(|it| !found.contains(&it.cast_unsigned()));
            missing.for_each(|it| {
                listing.warn(format!("`version_policy` names version {it}, which has no folder"))
            });
        }
        Some(Choice::All(_)) | None => {}
    }
    if found.is_empty() {
        listing.refuse("`version_policy` leaves no version to serve");
    }
    found
}

fn read_labels(listing: &mut Listing) {
    let outputs = listing.config.output.clone();
    for output in outputs.into_iter().filter(|output| !output.label_filename.is_empty()) {
        let file = folders::inside(listing.folder(), &output.label_filename);
        let read =
            |file: PathBuf| diagnose::read(&file, LABEL_BYTES).map_err(|it| format!("{it:#}"));
        match file.and_then(read).map(|text| text.lines().map(str::to_owned).collect()) {
            Ok(labels) => _ = listing.labels.insert(output.name, labels),
            Err(reason) => listing.refuse(format!("`label_filename`: {reason}")),
        }
    }
}
