//! A request's inputs, as `infer` and `bench` take them.

use std::path::Path;

use anyhow::bail;
use pillion::{AnyTensor, Client, Model, ModelInfo, Request};

use super::catalog::has_extension;
use super::npy::{self, Array};

pub const HELP: &str = "NAME=FILE.npy, FILE.npz with arrays named as the inputs, or FILE.npy for the \
    model's only input or the one named as the file";

pub fn read(arguments: &[String], model: &ModelInfo) -> anyhow::Result<Vec<(String, Array)>> {
    let mut arrays = Vec::new();
    for argument in arguments {
        let path = Path::new(argument);
        // Both a name and a path can hold an equals sign.
        let of_input = |name: &str| argument.strip_prefix(name)?.strip_prefix('=');
        let named =
            model.inputs.iter().find_map(|input| Some((&*input.name, of_input(&input.name)?)));
        if let Some((name, file)) = named.or(argument.split_once('=').filter(|_| !path.exists())) {
            arrays.push((name.to_owned(), npy::read_npy(Path::new(file))?));
        } else if has_extension(path, "npz") {
            arrays.extend(npy::read_npz(path)?);
        } else {
            let stem = path.file_stem().unwrap_or_default();
            let only = model.inputs.first().filter(|_| model.inputs.len() == 1);
            let Some(input) = only.or(model.inputs.iter().find(|input| *input.name == *stem))
            else {
                let names: Vec<_> = model.inputs.iter().map(|input| &input.name).collect();
                bail!("say which of the inputs {names:?} {path:?} is, with NAME={argument}");
            };
            arrays.push((input.name.clone(), npy::read_npy(path)?));
        }
    }
    Ok(arrays)
}

/// Arrays in one client's shared memory.
pub struct Inputs<'a>(Vec<(&'a str, AnyTensor)>);

impl<'a> Inputs<'a> {
    pub fn share(client: &Client, arrays: &'a [(String, Array)]) -> pillion::Result<Self> {
        let share = |(name, Array { layout, bytes }): &'a (String, Array)| {
            Ok((name.as_str(), client.tensor_from_bytes(layout.dtype, &layout.shape, bytes)?))
        };
        arrays.iter().map(share).collect::<pillion::Result<_>>().map(Self)
    }

    pub fn request<'b>(&'b self, model: &'b Model) -> Request<'b> {
        self.0.iter().fold(model.request(), |request, (name, tensor)| request.input(name, tensor))
    }
}
