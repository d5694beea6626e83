//! `pillion.toml`, and the settings of a load.

use std::path::Path;
use std::time::Duration;

use pillion_config::{Config, Definition, Preprocess, Settings, diagnose, is_builtin, parse_time};
use pillion_models::pipeline::{self, draw};
use pillion_protocol::DType;
use pillion_protocol::fuzzing::{Parser, accepted, texts};
use pillion_tensor::signature::{Axis, IndexedAxis, Port, Signature};

pub const FILE: Parser = Parser { check: file, seeds: file_seeds };
pub const SETTINGS: Parser = Parser {
    check: settings,
    seeds: || {
        texts(&[
            "max_batch = 8\nmax_wait = '1.5ms'\nrun_timeout = '2m 3s'\nlatency_target = '5ms'\nprogram_memory = '1.5 GB'",
            "pad = { axis = 1, buckets = [64, 32], fill = { ids = 1, mask = 0.5 } }",
            "pad = [{ axis = 2, buckets = [8] }, { axis = 1, buckets = [4, 2], fill = 1 }]",
            "engine = 'migraphx'\nprecision = 'fp16'\n[pad]\naxis = 1\nbuckets = [8]\nfill = -1",
            "preprocess = { mean = [123.5, 116, 103], scale = 0.017, swap_rb = true }",
            "[preprocess]\ninput = 'image'\nlayout = 'nhwc'\nmean = 0.5\nstd = [1e-3, 2, 3, 4]",
        ])
    },
};
pub const TIME: Parser = Parser { check: time, seeds: || texts(&["10ms", "1.5h 2m", "4weeks"]) };

const RULES: &str = r#"
socket_mode = "0660"
socket_group = 44
slice = "10ms"
metrics = "127.0.0.1:9400"
devices = [0, "hip:c3:00.0"]
cache_dir = "~/cache"
quotas.user = { requests = 0, mapped_bytes = "1 GiB" }
users."*" = { models = ["ocr-*"], load = false, weight = 2 }
users.1000.quotas.process.regions = 4
groups.44.max_priority = -1
clients."camera-*".weight = 10
"#;

fn file(input: &[u8]) -> bool {
    let text = match diagnose::decode(input) {
        Ok(text) => text,
        Err(error) => {
            assert!(str::from_utf8(input).is_err() && format!("{error}").contains("UTF-8"));
            return false;
        }
    };
    let config = match Config::of_file(Path::new("/pillion.toml"), &text) {
        Ok(config) => config,
        Err(error) => {
            let message = error.root_cause().to_string();
            let place = message.strip_prefix("line ").and_then(|rest| rest.split_once(':'));
            if let Some((line, _)) = place {
                assert!((1..=text.split('\n').count()).contains(&line.parse().unwrap()));
            }
            assert!(!message.is_empty());
            return false;
        }
    };
    assert!(config.socket_mode.is_none_or(|mode| mode.0 & !0o177 == 0o600));
    assert!(config.socket.iter().chain(&config.cache_dir).all(|path| path.is_absolute()));
    assert_eq!(config.changes_that_need_a_restart(&config).count(), 0);
    for (name, settings) in &config.models {
        assert!(config.places.contains_key(name.get_ref()));
        assert!(settings.path.iter().all(|path| path.is_absolute() || is_builtin(path)));
        check_settings(settings);
        // A model is loaded again from this text. NaN is not equal to itself, but prints the same.
        let again =
            Settings { path: settings.path.clone(), ..Settings::parse(&settings.text).unwrap() };
        assert_eq!(format!("{again:?}"), format!("{settings:?}"));
    }
    for (name, definition) in &config.pipelines {
        assert_eq!(
            Definition::parse(&config.pipeline_texts[name.get_ref()]).as_ref(),
            Ok(definition)
        );
        let Some(graph) = accepted(pipeline::bind(definition, &|_| None)) else { continue };
        for (at, step) in graph.steps.iter().enumerate() {
            assert!(
                step.needs().all(|value| graph.values[value].maker.is_none_or(|maker| maker < at))
            );
        }
        assert!(draw::text(&graph).iter().all(|line| !line.contains(char::is_control)));
    }
    true
}

fn file_seeds() -> Vec<Vec<u8>> {
    let first_format = include_str!("../../../tests/fixtures/pillion-v1.toml");
    let wide = "\u{feff}[models.\"é\"]\r\nbatch = false".encode_utf16().flat_map(u16::to_le_bytes);
    vec![first_format.into(), RULES.into(), wide.collect()]
}

fn settings(input: &[u8]) -> bool {
    let Some(settings) = accepted(Settings::parse(&String::from_utf8_lossy(input))) else {
        return false;
    };
    assert!(settings.path.is_none());
    check_settings(&settings);
    true
}

fn check_settings(settings: &Settings) {
    assert!(settings.max_batch() > 0 && settings.instances.is_none_or(|count| count.0 > 0));
    assert!(settings.max_wait <= Some(Duration::from_secs(60)));
    assert!(settings.run_timeout.is_none_or(|time| !time.is_zero()));
    settings.preprocess.iter().for_each(check_preprocess);

    let port = |name, dtype, axis| Port {
        dtype: Some(dtype),
        shape: Some(vec![Axis::Free(None), axis]),
        ..Port::named(name)
    };
    let ids = port("ids", DType::Int64, Axis::Free(None));
    let inputs = vec![
        Port { indexes: vec![IndexedAxis::Fixed(100)], ..ids },
        port("mask", DType::Float16, Axis::Free(None)),
        port("fixed", DType::UInt8, Axis::Fixed(3)),
    ];
    let signature = Signature { inputs, outputs: Vec::new() };
    let Some(padding) = settings.pad.as_ref().and_then(|pad| accepted(pad.resolve(&signature)))
    else {
        return;
    };
    let [axis] = &padding.axes[..] else { panic!("{padding:?}") };
    assert!(axis.buckets[0] > 0 && axis.buckets.is_sorted_by(|a, b| a < b));
    let [Some(id), Some(mask), None] = &padding.fills[..] else { panic!("{padding:?}") };
    assert!((-100..100).contains(&i64::from_le_bytes(id[..].try_into().unwrap())));
    assert_eq!(mask.len(), 2);
}

fn check_preprocess(preprocess: &Preprocess) {
    let shape = Some(vec![Axis::Free(None); 4]);
    let image = Port { dtype: Some(DType::Float32), shape, ..Port::named("image") };
    let signature = Signature { inputs: vec![image], outputs: Vec::new() };
    let Some(steps) = accepted(preprocess.resolve(&signature)) else { return };
    assert!(!steps.swaps_red_and_blue || matches!(steps.channels, Some(3 | 4)));
    assert!(steps.scale.is_none() || steps.std.is_none());
    assert!(steps.std.iter().flatten().all(|&number| number != 0.0));
    for numbers in [steps.mean, steps.scale, steps.std].iter().flatten() {
        assert!(numbers.len() == 1 || Some(numbers.len()) == steps.channels);
        assert!(numbers.iter().all(|number| number.is_finite()));
    }
}

fn time(input: &[u8]) -> bool {
    let Ok(time) = parse_time(&String::from_utf8_lossy(input)) else { return false };
    assert!(!time.is_zero() && time <= Duration::from_secs(30 * 24 * 3600));
    assert_eq!(parse_time(&humantime::format_duration(time).to_string()), Ok(time));
    true
}
