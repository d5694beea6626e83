//! `--shape`, as `bench` and `compile` take it.

use anyhow::{Context, bail};
use pillion::{DType, TensorSpec};
use pillion_protocol::shape::{self, Shape};
use pillion_tensor::Layout;

/// With no name, it is for every input that has none of its own.
pub type NamedShape = (Option<String>, Shape);

pub fn parse(text: &str) -> anyhow::Result<NamedShape> {
    let (name, axes) =
        text.rsplit_once('=').map_or((None, text), |(name, axes)| (Some(name.to_owned()), axes));
    let shape =
        axes.split([',', 'x']).map(|length| length.trim().parse()).collect::<Result<_, _>>();
    Ok((name, shape.context("expected lengths such as 1,3,224,224")?))
}

/// A layout for each of `wanted`, which are among `inputs`. One with no shape given has one row.
pub fn resolve(
    inputs: &[TensorSpec],
    shapes: &[NamedShape],
    wanted: &[TensorSpec],
) -> anyhow::Result<Vec<Layout>> {
    let mut names = shapes.iter().filter_map(|(name, _)| name.as_ref());
    if let Some(name) = names.find(|&name| inputs.iter().all(|input| input.name != *name)) {
        bail!("--shape: the model has no input {name:?}");
    }
    let layout = |spec: &TensorSpec| {
        let given = |name| shapes.iter().find(|it| it.0.as_ref() == name).map(|it| it.1.clone());
        let shape = given(Some(&spec.name)).or(given(None)).or(one_row(spec));
        let shape = shape.with_context(|| {
            format!("input {spec} has free axes (-1); give its shape with --shape")
        })?;
        let layout = Layout { dtype: spec.dtype.unwrap_or(DType::Float32), shape };
        if shape::checked_size(layout.dtype, &layout.shape)?.is_none() {
            bail!("input {spec} holds strings; give a file for it");
        }
        Ok(layout)
    };
    wanted.iter().map(layout).collect()
}

fn one_row(spec: &TensorSpec) -> Option<Shape> {
    let length =
        |(axis, &length): (usize, &i64)| usize::try_from(length).ok().or((axis == 0).then_some(1));
    spec.shape.as_deref().unwrap_or(&[-1]).iter().enumerate().map(length).collect()
}
