//! Reads the two macros that the crates declare items with: `opaque!` and `api!`.

use anyhow::{Result, bail, ensure};
use proc_macro2::{Group, TokenStream, TokenTree};
use syn::parse::{ParseStream, Parser};
use syn::{Ident, ImplItem, Item, ItemStruct, ReturnType, Token, Type, parse_quote};

use crate::bindings::{Function, text};

pub fn opaque_names(call: TokenStream) -> Result<Vec<String>> {
    call.into_iter().map(|name| Ok(syn::parse2::<Ident>(name.into())?.to_string())).collect()
}

/// Each entry is `name(arguments) -> result;`, and gives `Status` where it names no result.
pub fn functions(call: TokenStream) -> Result<Vec<Function>> {
    let entries = |input: ParseStream| {
        let (mut functions, mut is_optional) = (Vec::new(), false);
        while !input.is_empty() {
            if input.parse::<Option<Token![@]>>()?.is_some() {
                if input.parse::<Ident>()? != "optional" {
                    return Err(input.error("only @optional is known"));
                }
                is_optional = true;
                continue;
            }
            let name = input.parse::<Ident>()?.to_string();
            let arguments: Group = input.parse()?;
            let result: Type = match input.parse()? {
                ReturnType::Type(_, result) => *result,
                ReturnType::Default => parse_quote!(Status),
            };
            input.parse::<Token![;]>()?;
            let pointer = parse_quote!(unsafe extern "C" fn #arguments -> #result);
            functions.push(Function { name, pointer, is_optional });
        }
        Ok(functions)
    };
    Ok(entries.parse2(call)?)
}

/// Makes sure that a macro declares what the functions above assume, and nothing besides.
pub fn check_definition(name: &str, rules: TokenStream) -> Result<()> {
    let rules: Vec<_> = rules.into_iter().collect();
    let ([_, _, _, TokenTree::Group(body)] | [_, _, _, TokenTree::Group(body), _]) = &rules[..]
    else {
        bail!("it must have one rule");
    };
    let items = syn::parse2::<syn::File>(expand_once(body.stream()))?.items;
    let is_as_assumed = match (name, &items[..]) {
        ("opaque", [Item::Struct(opaque)]) => text(&opaque.fields) == "{ _private : [u8 ; 0] , }",
        ("api", [Item::Struct(api), Item::Impl(methods)]) => {
            has_only_entries(api)
                && methods.items.iter().all(|item| matches!(item, ImplItem::Fn(_)))
        }
        _ => false,
    };
    ensure!(is_as_assumed, "what the macro declares is unknown");
    Ok(())
}

fn has_only_entries(api: &ItemStruct) -> bool {
    let known: [Type; 4] = [
        parse_quote!(unsafe extern "C" fn(VARIABLE) -> VARIABLE),
        parse_quote!(unsafe extern "C" fn(VARIABLE) -> Status),
        parse_quote!(Option<unsafe extern "C" fn(VARIABLE) -> VARIABLE>),
        parse_quote!(Option<unsafe extern "C" fn(VARIABLE) -> Status>),
    ];
    api.fields.iter().all(|field| {
        text(&field.ident) == "VARIABLE" && known.iter().any(|ty| text(ty) == text(&field.ty))
    })
}

/// Turns a macro's body into plain Rust: each repetition runs once, and `$x` becomes `VARIABLE`.
fn expand_once(body: TokenStream) -> TokenStream {
    let is =
        |token: &TokenTree, mark| matches!(token, TokenTree::Punct(it) if it.as_char() == mark);
    let mut expanded = TokenStream::new();
    let mut tokens = body.into_iter();
    while let Some(token) = tokens.next() {
        expanded.extend(match token {
            TokenTree::Group(group) => {
                TokenTree::from(Group::new(group.delimiter(), expand_once(group.stream()))).into()
            }
            dollar if is(&dollar, '$') => match tokens.next() {
                Some(TokenTree::Group(repeated)) => {
                    tokens.find(|token| is(token, '*') || is(token, '+') || is(token, '?'));
                    expand_once(repeated.stream())
                }
                _ => quote::quote!(VARIABLE),
            },
            other => other.into(),
        });
    }
    expanded
}
