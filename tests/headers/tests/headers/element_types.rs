//! MIGraphX's element types have no constants in `sys/`: the daemon counts them from bool.

use std::fs;

use anyhow::{Context, Result};
use pillion_headers::{Headers, MIGRAPHX, repository};
use quote::ToTokens;
use syn::{Expr, Item};

/// The header's name for each entry of the daemon's `TYPES`, and `None` for the gaps.
fn daemons_order() -> Result<Vec<Option<String>>> {
    let source = fs::read_to_string(repository().join("daemon/engine-migraphx/src/library.rs"))?;
    let table = syn::parse_file(&source)?.items.into_iter().find_map(|item| match item {
        Item::Const(table) if table.ident == "TYPES" => Some(*table.expr),
        _ => None,
    });
    let Some(Expr::Array(table)) = table else { anyhow::bail!("found no array named TYPES") };
    let c_name = |entry: &Expr| {
        let entry = entry.to_token_stream().to_string().replace(' ', "");
        if entry == "None" {
            return Ok(None);
        }
        let dtype = entry.strip_prefix("Some(DType::").and_then(|rest| rest.strip_suffix(')'));
        let name = match dtype.with_context(|| format!("cannot check `{entry}`"))? {
            "Float16" => "half",
            "Float32" => "float",
            "Float64" => "double",
            "BFloat16" => "bf16",
            other => &other.to_lowercase(),
        };
        Ok(Some(format!("migraphx_shape_{name}_type")))
    };
    table.elems.iter().map(c_name).collect()
}

fn check_order(order: &[Option<String>], headers: &Headers) -> Result<()> {
    let excused = headers.excused(&MIGRAPHX)?;
    let served = order.iter().enumerate().filter_map(|(at, name)| Some((at, name.as_ref()?)));
    let assertions = served.filter(|(_, name)| !excused(name)).map(|(at, name)| {
        format!("_Static_assert({name} == migraphx_shape_bool_type + {at}, \"is out of order\");\n")
    });
    headers.compile(&MIGRAPHX, &assertions.collect::<String>())
}

#[test]
fn the_daemon_has_them_in_the_order_of_the_header() -> Result<()> {
    let order = daemons_order()?;
    Headers::all(&MIGRAPHX)?.iter().try_for_each(|headers| check_order(&order, headers))
}

#[test]
fn another_order_is_caught() -> Result<()> {
    let mut order = daemons_order()?;
    order.swap(4, 5);
    let error = check_order(&order, &Headers::in_use()).unwrap_err().to_string();
    assert!(error.contains("is out of order"), "{error}");
    Ok(())
}

#[test]
fn the_size_of_type_4_tells_the_number_of_bool() -> Result<()> {
    let probe = r#"_Static_assert(
        (migraphx_shape_double_type == 4 && migraphx_shape_bool_type == 1) ||
        (migraphx_shape_float_type == 4 && migraphx_shape_bool_type == 2), "renumbered again");"#;
    Headers::all(&MIGRAPHX)?.iter().try_for_each(|headers| headers.compile(&MIGRAPHX, probe))
}
