//! A request's inputs, as `infer` and `bench` take them.

use std::path::Path;

use anyhow::bail;
use pillion::{AnyTensor, Client, Device, DeviceBuffer, Model, ModelInfo, Request, View};
use pillion_config::has_extension;
use pillion_tensor::Layout;

use super::npy::{self, Array};

pub const HELP: &str = "NAME=FILE.npy, FILE.npz with arrays named as the inputs, or FILE.npy for the \
    model's only input or the one named as the file";

pub const DEVICE_HELP: &str = "Put the tensors on this GPU, such as hip:0, and not in host memory";

pub enum Argument<'a> {
    /// An input's name, and its file.
    Array(&'a str, &'a Path),
    Archive(&'a Path),
}

pub fn read(arguments: &[String], model: &ModelInfo) -> anyhow::Result<Vec<(String, Array)>> {
    let mut arrays = Vec::new();
    for argument in arguments {
        match understand(argument, Path::new(argument).exists(), model)? {
            Argument::Array(name, path) => arrays.push((name.to_owned(), npy::read_npy(path)?)),
            Argument::Archive(path) => arrays.extend(npy::read_npz(path)?),
        }
    }
    Ok(arrays)
}

pub fn understand<'a>(
    argument: &'a str,
    is_a_file: bool,
    model: &'a ModelInfo,
) -> anyhow::Result<Argument<'a>> {
    let path = Path::new(argument);
    // Both a name and a path can hold an equals sign.
    let of_input = |name: &str| argument.strip_prefix(name)?.strip_prefix('=');
    let named = model.inputs.iter().find_map(|input| Some((&*input.name, of_input(&input.name)?)));
    if let Some((name, file)) = named.or(argument.split_once('=').filter(|_| !is_a_file)) {
        return Ok(Argument::Array(name, Path::new(file)));
    } else if has_extension(path, "npz") {
        return Ok(Argument::Archive(path));
    }
    let stem = path.file_stem().unwrap_or_default();
    let only = model.inputs.first().filter(|_| model.inputs.len() == 1);
    let Some(input) = only.or(model.inputs.iter().find(|input| *input.name == *stem)) else {
        let names: Vec<_> = model.inputs.iter().map(|input| &input.name).collect();
        bail!("say which of the inputs {names:?} {path:?} is, with NAME={argument}");
    };
    Ok(Argument::Array(&input.name, path))
}

/// Arrays in memory that one client shares with the daemon.
pub struct Inputs<'a> {
    device: Option<Device>,
    inputs: Vec<(&'a str, Shared)>,
    outputs: Vec<(String, View, DeviceBuffer)>,
}

enum Shared {
    Host(AnyTensor),
    Device { view: View, _buffer: DeviceBuffer },
}

impl<'a> Inputs<'a> {
    pub fn share(
        client: &Client,
        arrays: &'a [(String, Array)],
        device: Option<&str>,
    ) -> pillion::Result<Self> {
        let (device, mut inputs) = (device.map(Device::open).transpose()?, Vec::new());
        for (name, Array { layout: Layout { dtype, shape }, bytes }) in arrays {
            let shared = if let Some(device) = &device {
                let buffer = client.allocate_on(device, bytes.len().max(1))?;
                buffer.write(0, bytes)?;
                Shared::Device { view: buffer.view(0, *dtype, shape)?, _buffer: buffer }
            } else {
                Shared::Host(client.tensor_from_bytes(*dtype, shape, bytes)?)
            };
            inputs.push((&**name, shared));
        }
        Ok(Self { device, inputs, outputs: Vec::new() })
    }

    /// If the inputs are on a GPU, later outputs land there too. One request finds their shapes.
    pub fn keep_outputs_beside(&mut self, client: &Client, model: &Model) -> pillion::Result<()> {
        let Some(device) = &self.device else { return Ok(()) };
        for (name, tensor) in self.request(model).infer()?.outputs() {
            let buffer = client.allocate_on(device, tensor.as_bytes().len().max(1))?;
            let view = buffer.view(0, tensor.dtype(), tensor.shape())?;
            self.outputs.push((name.to_owned(), view, buffer));
        }
        Ok(())
    }

    pub fn request<'b>(&'b self, model: &'b Model) -> Request<'b> {
        let request = self.inputs.iter().fold(model.request(), |request, input| match input {
            (name, Shared::Host(tensor)) => request.input(name, tensor),
            (name, Shared::Device { view, .. }) => request.input(name, view),
        });
        self.outputs
            .iter()
            .fold(request, |request, (name, view, _)| request.output_into(name, view))
    }
}
