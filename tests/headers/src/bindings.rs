//! What a crate in `sys/` declares, read from its source.

use anyhow::{Context, Result, anyhow, bail, ensure};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::{Attribute, Expr, ExprLit, Fields, Item, ItemStruct, ItemUse, Lit, Type, UnOp};

use crate::macros;

#[derive(Default)]
pub struct Bindings {
    pub sonames: Vec<String>,
    pub(crate) aliases: Vec<(String, Type)>,
    pub(crate) constants: Vec<(String, Type, i128)>,
    pub(crate) opaque: Vec<String>,
    pub(crate) structs: Vec<Struct>,
    pub(crate) functions: Vec<Function>,
}

pub(crate) struct Struct {
    pub name: String,
    pub fields: Vec<(String, Type)>,
}

pub(crate) struct Function {
    pub name: String,
    pub pointer: Type,
    /// Older releases lack it.
    pub is_optional: bool,
}

impl Bindings {
    pub fn parse(source: &str) -> Result<Self> {
        let mut bindings = Self::default();
        for item in syn::parse_file(source)?.items {
            bindings.add(&item).with_context(|| format!("cannot check `{}`", text(&item)))?;
        }
        Ok(bindings)
    }

    fn add(&mut self, item: &Item) -> Result<()> {
        match item {
            Item::Use(import) => check_import(import)?,
            Item::Type(alias) => {
                check_attributes(&alias.attrs)?;
                self.aliases.push((alias.ident.to_string(), (*alias.ty).clone()));
            }
            Item::Const(constant) => {
                check_attributes(&constant.attrs)?;
                match constant.ident.to_string() {
                    name if name.starts_with("SONAME") => self.add_sonames(&constant.expr)?,
                    name => {
                        let value = integer(&constant.expr)?;
                        self.constants.push((name, (*constant.ty).clone(), value));
                    }
                }
            }
            Item::Struct(definition) => self.structs.push(c_struct(definition)?),
            Item::Macro(item) => {
                check_attributes(&item.attrs)?;
                let tokens = item.mac.tokens.clone();
                match text(&item.mac.path).as_str() {
                    "macro_rules" => macros::check_definition(&text(&item.ident), tokens)?,
                    "opaque" => self.opaque.extend(macros::opaque_names(tokens)?),
                    "api" => self.functions.extend(macros::functions(tokens)?),
                    _ => bail!("the macro is unknown"),
                }
            }
            _ => bail!("this kind of item is unknown"),
        }
        Ok(())
    }

    fn add_sonames(&mut self, value: &Expr) -> Result<()> {
        match value {
            Expr::Lit(ExprLit { lit: Lit::Str(name), .. }) => self.sonames.push(name.value()),
            Expr::Array(names) => names.elems.iter().try_for_each(|name| self.add_sonames(name))?,
            _ => bail!("a soname must be a string literal"),
        }
        Ok(())
    }
}

/// Types are translated by name, so an import must not give a name another meaning, or export
/// items that are declared elsewhere.
fn check_import(import: &ItemUse) -> Result<()> {
    let path = text(&import.tree);
    let is_known = path.starts_with("std :: ffi ::") || path.starts_with("libloading ::");
    ensure!(is_known && !path.contains(" as "), "only std::ffi and libloading are known");
    Ok(())
}

/// Any other attribute might change a layout, or whether the item exists.
fn check_attributes(attributes: &[Attribute]) -> Result<()> {
    for attribute in attributes {
        let is_known =
            ["allow", "derive", "doc"].iter().any(|name| attribute.path().is_ident(name));
        ensure!(is_known || is_repr_c(attribute), "`{}` is unknown", text(attribute));
    }
    Ok(())
}

fn is_repr_c(attribute: &Attribute) -> bool {
    text(&attribute.meta) == "repr (C)"
}

fn c_struct(definition: &ItemStruct) -> Result<Struct> {
    check_attributes(&definition.attrs)?;
    ensure!(definition.attrs.iter().any(is_repr_c), "it is not #[repr(C)]");
    ensure!(matches!(definition.fields, Fields::Named(_)), "its fields have no names");
    let mut fields = Vec::new();
    for field in &definition.fields {
        check_attributes(&field.attrs)?;
        fields.extend(field.ident.iter().map(|name| (name.unraw().to_string(), field.ty.clone())));
    }
    Ok(Struct { name: definition.ident.to_string(), fields })
}

pub(crate) fn integer(value: &Expr) -> Result<i128> {
    match value {
        Expr::Lit(ExprLit { lit: Lit::Int(number), .. }) => Ok(number.base10_parse()?),
        Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)) => Ok(-integer(&unary.expr)?),
        _ => Err(anyhow!("`{}` is not an integer literal", text(value))),
    }
}

pub(crate) fn text(syntax: &impl ToTokens) -> String {
    syntax.to_token_stream().to_string()
}
