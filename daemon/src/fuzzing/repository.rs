//! The configurations in Triton's and AMD's repositories.

use pillion_config::{Config, Definition};
use pillion_models::pipeline;
use pillion_protocol::ModelInfo;
use pillion_protocol::fuzzing::{Parser, accepted, texts};
use pillion_repository::{self as repository, Listing, Metadata, Scope, ports};

macro_rules! samples {
    ($($path:literal),*) => {
        || texts(&[$(include_str!(concat!("../../../tests/fixtures/", $path))),*])
    };
}

pub const PROTOBUF_TEXT: Parser = Parser {
    check: |input| check(input, false),
    seeds: samples![
        "triton/tutorial/batching/config.pbtxt",
        "triton/ensemble/sentence/config.pbtxt",
        "triton/shared/specific/config.pbtxt",
        "python_backend/witness/config.pbtxt"
    ],
};
pub const TOML: Parser = Parser {
    check: |input| check(input, true),
    seeds: samples!["amd/mix/config.toml", "amd/chain/config.toml"],
};

fn check(input: &[u8], is_toml: bool) -> bool {
    let (text, scope) =
        (String::from_utf8_lossy(input), Scope { is_config_only: true, version: None });
    let entries = repository::read_text(Listing::default(), &text, is_toml, scope);
    assert!(!entries.is_empty());
    entries.into_iter().all(|entry| {
        let is_pipeline = entry.is_pipeline();
        let (settings, listing) = entry.settings(&Config::default());
        if accepted(listing.check()).is_none() {
            return false;
        }
        let stated = ports::inputs(&listing.config).expect("a fault would have refused it");
        assert_eq!(Metadata::new(&ModelInfo::default(), Some(&listing)).inputs.len(), stated.len());
        let bind = |definition: Definition| pipeline::bind(&definition, &|_| None);
        !is_pipeline || accepted(Definition::parse(&settings.text).and_then(bind)).is_some()
    })
}
