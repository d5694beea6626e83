//! The values of the command line's arguments.

use std::path::Path;

use pillion_config::Selector;
use pillion_memory::device::parse_pci;
use pillion_protocol::fuzzing::{Parser, texts};
use pillion_protocol::{DType, ModelInfo, wire};

use crate::cli::inputs::{Argument, understand};
use crate::cli::{bench, compile, shapes};

pub const SHAPES: Parser =
    Parser { check: shapes, seeds: || texts(&["1,3,224,224", "2x3", "a=1,8 a=b=4", "a=4096"]) };
pub const DURATION: Parser =
    Parser { check: duration, seeds: || texts(&["5", "0.25", "1e3", "2ms", "1.5h 30s", "3years"]) };
pub const GPU: Parser =
    Parser { check: gpu, seeds: || texts(&["0", "cuda:1", "hip:0000:C3:00.0", " 3:0.0"]) };
pub const INPUT: Parser =
    Parser { check: input, seeds: || texts(&["a=x.npy", "a=b=x=y.npy", "all.NPZ", "dir/a.npy"]) };

fn model() -> ModelInfo {
    let spec = |name: &str| {
        wire::TensorSpec::describe(name.into(), Some(DType::Int64), Some(vec![-1, 8]), Vec::new())
    };
    let mut model = ModelInfo::default();
    model.inputs = vec![spec("a=b"), spec("a")];
    model
}

fn shapes(input: &[u8]) -> bool {
    let Ok(compile::Request(named)) = compile::parse_request(&String::from_utf8_lossy(input))
    else {
        return false;
    };
    for given @ (name, shape) in &named {
        let axes: Vec<_> = shape.iter().map(usize::to_string).collect();
        let name = name.as_ref().map(|name| format!("{name}=")).unwrap_or_default();
        assert_eq!(&shapes::parse(&(name + &axes.join(","))).unwrap(), given);
    }
    let inputs = model().inputs;
    let Ok(layouts) = shapes::resolve(&inputs, &named, &inputs) else { return false };
    assert!(layouts.len() == inputs.len() && layouts.iter().all(|layout| layout.size().is_ok()));
    true
}

fn duration(input: &[u8]) -> bool {
    let Ok(time) = bench::parse_duration(&String::from_utf8_lossy(input)) else { return false };
    // `load` hands a time to the daemon in this form.
    let shown = humantime::format_duration(time).to_string();
    assert_eq!(bench::parse_duration(&shown).unwrap(), time);
    true
}

fn gpu(input: &[u8]) -> bool {
    let selector = match String::from_utf8_lossy(input).parse::<Selector>() {
        Ok(selector) => selector,
        Err(message) => {
            assert!(!message.contains(char::is_control), "{message:?}");
            return false;
        }
    };
    let shown = match &selector {
        Selector::Ordinal(ordinal) => ordinal.to_string(),
        Selector::Pci(address) => {
            assert_eq!(parse_pci(&address.to_uppercase()).as_ref(), Some(address));
            address.clone()
        }
    };
    assert_eq!(shown.parse(), Ok(selector));
    true
}

fn input(input: &[u8]) -> bool {
    let (text, model) = (String::from_utf8_lossy(input), model());
    let is_understood = |exists| {
        let Ok(argument) = understand(&text, exists, &model) else { return false };
        let whole = Path::new(&*text);
        match argument {
            Argument::Archive(path) => assert_eq!(path, whole),
            Argument::Array(name, path) if path.as_os_str() == whole.as_os_str() => {
                assert!(model.inputs.iter().any(|input| input.name == name));
            }
            Argument::Array(name, path) => assert_eq!(format!("{name}={}", path.display()), text),
        }
        true
    };
    is_understood(false) & is_understood(true)
}
