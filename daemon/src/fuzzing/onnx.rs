//! ONNX files, and all that is worked out from them.

use std::collections::HashSet;
use std::path::{Component, Path};

use bytes::Bytes;
use pillion_config::Settings;
use pillion_onnx::{self, Facts, first_axis, frames, integers, labels, rows};
use pillion_protocol::fuzzing::{Choices, Parser, accepted};
use pillion_protocol::{DType, limits};
use pillion_tensor::signature::{Axis, IndexedAxis, Port, Signature};
use pillion_tensor::values::is_index;
use prost::Message;

use super::graphs;

pub const FILE: Parser = Parser { check: file, seeds: small_fixtures };
pub const GRAPH: Parser = Parser { check: graph, seeds: graph_seeds };

const LARGEST_SEED: u64 = 4 << 10;

fn graph(input: &[u8]) -> bool {
    file(&graphs::model(&mut Choices(input)).encode_to_vec())
}

fn file(input: &[u8]) -> bool {
    let read = pillion_onnx::read(Bytes::copy_from_slice(input));
    let Some(facts) = accepted(read) else { return false };
    let labels = labels::read(&facts);
    let entries = labels.properties.iter().chain(&labels.metadata);
    let size: usize = entries.map(|(key, value)| key.len() + value.len()).sum();
    assert!(size <= limits::METADATA_BYTES);

    // The rewriter also reads `value_info`, so it may refuse what the reader takes.
    accepted(first_axis::free(&facts)).into_iter().for_each(|freed| check_freed(&facts, freed));
    check_frames(&facts);
    check_cut(&facts);
    // The check of a request relies on these.
    let equal_axes = rows::prove(&facts).unwrap_or_default().equal_axes;
    assert!(equal_axes.iter().all(|axes| axes.len() > 1));
    assert!(
        equal_axes
            .concat()
            .iter()
            .all(|&(input, axis)| facts.signature.inputs[input].is_free(axis))
    );
    check_ports(&facts.signature.inputs);
    check_ports(&facts.signature.outputs);
    check_indexes(&facts.signature);
    for path in facts.external.files.keys() {
        let leaves = |part| matches!(part, Component::RootDir | Component::ParentDir);
        assert!(path.file_name().is_some() && !path.components().any(leaves), "{path:?}");
    }

    // Nothing lies under /dev/null, so no external file is opened.
    match integers::analyse(&facts, Path::new("/dev/null")).limits {
        Err(operator) => assert!(facts.operators.contains(&operator)),
        Ok(limits) => {
            for (name, limit) in limits {
                assert!(facts.signature.inputs.iter().any(|port| port.name == name));
                assert!((1.0..=integers::EXACT).contains(&limit), "{name:?} is limited to {limit}");
            }
        }
    }
    true
}

/// Clients get the original's signature, and the engine the variant's.
fn check_cut(facts: &Facts) {
    let cut = pillion_onnx::cut::cut(facts, |node| node.op == "NonZero");
    let Some(halves) = accepted(cut).flatten() else { return };
    let halves = [halves.body, halves.tail].map(|half| accepted(pillion_onnx::read(half)));
    let [Some(body), Some(tail)] = halves else { return };
    let (whole, body, tail) = (&facts.signature, body.signature, tail.signature);
    let has = |ports: &[&[Port]], port: &Port| ports.concat().iter().any(|it| it.name == port.name);
    assert!(body.inputs.iter().all(|port| has(&[&whole.inputs], port)));
    assert!(tail.inputs.iter().all(|port| has(&[&whole.inputs, &body.outputs], port)));
    assert!(whole.outputs.iter().all(|port| has(&[&body.outputs, &tail.outputs], port)));
}

fn check_freed(original: &Facts, freed: Bytes) {
    let freed = pillion_onnx::read(freed).unwrap();
    assert_eq!(freed.external.files, original.external.files);
    assert!(!first_axis::is_fixed_at_one(&freed.signature));
    let with_one_row = |ports: &[Port]| -> Vec<_> {
        let fix = |axis: &Axis| match axis {
            Axis::Free(Some(name)) if name == first_axis::AXIS_NAME => Axis::Fixed(1),
            _ => axis.clone(),
        };
        let shape = |port: &Port| Some(port.shape.as_ref()?.iter().map(fix).collect::<Vec<_>>());
        ports.iter().map(|port| (port.name.clone(), port.dtype, shape(port))).collect()
    };
    assert_eq!(with_one_row(&freed.signature.inputs), with_one_row(&original.signature.inputs));
    assert_eq!(with_one_row(&freed.signature.outputs), with_one_row(&original.signature.outputs));
}

/// Only the one input changes, and it keeps its place among the others.
fn check_frames(original: &Facts) {
    let preprocess = Settings::parse("preprocess = { mean = 1, std = 2 }").unwrap().preprocess;
    let Some(steps) = accepted(preprocess.unwrap().resolve(&original.signature)) else { return };
    let Some(rewritten) = accepted(frames::prepend(original, &steps)) else { return };
    let Facts { signature, external, .. } = pillion_onnx::read(rewritten).unwrap();
    assert_eq!(external.files, original.external.files);
    let mut expected = original.signature.clone();
    let input = expected.inputs.iter_mut().find(|port| port.name == steps.input).unwrap();
    input.dtype = Some(DType::UInt8);
    input.shape.as_mut().unwrap()[1..].rotate_left(1);
    let specs = |ports: &[Port]| ports.iter().map(Port::spec).collect::<Vec<_>>();
    assert_eq!(specs(&signature.inputs), specs(&expected.inputs));
    assert_eq!(specs(&signature.outputs), specs(&expected.outputs));
}

fn check_ports(ports: &[Port]) {
    let names: HashSet<_> = ports.iter().map(|port| &port.name).collect();
    assert!(names.len() == ports.len() && ports.len() <= limits::TENSORS);
    for spec in ports.iter().map(Port::spec) {
        assert!((1..=limits::NAME_BYTES).contains(&spec.name.len()) && !spec.name.contains('\0'));
        let shape = spec.shape.unwrap_or_default();
        assert!(shape.len() <= limits::RANK && shape.len() == spec.axis_names.len());
        assert!(shape.iter().all(|&length| length >= -1));
    }
}

/// The check of a request's indices relies on these.
fn check_indexes(signature: &Signature) {
    for port in &signature.inputs {
        for indexed in &port.indexes {
            assert!(port.dtype.is_some_and(is_index), "{port:?}");
            match *indexed {
                IndexedAxis::Fixed(length) => assert!(i64::try_from(length).is_ok()),
                IndexedAxis::OfInput { input, axis } => {
                    assert!(axis < signature.inputs[input].shape.as_ref().unwrap().len());
                }
            }
        }
    }
}

fn small_fixtures() -> Vec<Vec<u8>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.cache/fixtures");
    let entries = folder.read_dir().expect("the fixtures are missing; run this through `make`");
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "onnx"));
    paths.retain(|path| path.metadata().unwrap().len() <= LARGEST_SEED);
    paths.sort();
    paths.iter().map(|path| std::fs::read(path).unwrap()).collect()
}

fn graph_seeds() -> Vec<Vec<u8>> {
    let random = |seed| {
        let mut bytes = vec![0; 160];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        bytes
    };
    let is_valid = |choices: &Vec<u8>| {
        pillion_onnx::read(graphs::model(&mut Choices(choices)).encode_to_vec().into()).is_ok()
    };
    (0..).map(random).filter(is_valid).take(32).collect()
}
