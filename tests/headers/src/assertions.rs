//! Writes C that compiles only if the bindings match the header. It is C because HIP's C++
//! overloads would accept signatures that the exported functions do not have.

use anyhow::{Result, bail, ensure};
use syn::{ReturnType, Type};

use crate::bindings::{Bindings, Function, Struct, integer, text};
use crate::library::Library;

const PRELUDE: &str = "\
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#define SAME(a, b) __builtin_types_compatible_p(typeof(a) *, typeof(b) *)";

pub fn generate(library: &Library, bindings: &Bindings) -> Result<String> {
    let mut writer = Writer { library, bindings, lines: vec![PRELUDE.into()] };
    for name in &bindings.opaque {
        // A tag that the header lacks would be declared by this parameter list, which is a warning.
        writer.lines.push(format!("void opaque_{name}({} *);", writer.named_type(name)?));
    }
    for (name, target) in &bindings.aliases {
        writer.assert_same(name, &writer.named_type(name)?, target)?;
    }
    for (name, ty, value) in &bindings.constants {
        let (theirs, ty) = ((library.c_constant)(name), writer.c_type(ty)?);
        writer.assert(
            name,
            "value",
            format!("({theirs}) == {value} && ({ty})({theirs}) == {value}"),
        );
    }
    bindings.structs.iter().try_for_each(|definition| writer.check_struct(definition))?;
    bindings.functions.iter().try_for_each(|function| writer.check_function(function))?;
    Ok(writer.lines.join("\n"))
}

struct Writer<'a> {
    library: &'a Library,
    bindings: &'a Bindings,
    lines: Vec<String>,
}

impl Writer<'_> {
    fn assert(&mut self, item: &str, property: &str, condition: String) {
        self.lines
            .push(format!("_Static_assert({condition}, \"{item} has the wrong {property}\");"));
    }

    fn assert_same(&mut self, item: &str, theirs: &str, ours: &Type) -> Result<()> {
        self.assert(item, "type", format!("SAME({theirs}, {})", self.c_type(ours)?));
        Ok(())
    }

    fn check_function(&mut self, function: &Function) -> Result<()> {
        let symbol = (self.library.c_function)(&function.name);
        // C would follow the macro to another function, but dlsym does not.
        self.lines.push(format!("#ifdef {symbol}\n#error {symbol} is a macro\n#endif"));
        self.assert_same(&function.name, &format!("&{symbol}"), &function.pointer)
    }

    /// `#[repr(C)]` lays our struct out as C lays out a copy of it.
    fn check_struct(&mut self, Struct { name, fields }: &Struct) -> Result<()> {
        let (theirs, ours) = (self.named_type(name)?, format!("struct rust_{name}"));
        let mut members = String::new();
        for (field, ty) in fields {
            members += &format!("{} {field}; ", self.c_type(ty)?);
        }
        self.lines.push(format!("{ours} {{ {members}}};"));
        self.assert(name, "size", format!("sizeof({theirs}) == sizeof({ours})"));
        self.assert(name, "alignment", format!("_Alignof({theirs}) == _Alignof({ours})"));

        let mut values = Vec::new();
        for (field, ty) in fields.iter().filter(|(field, _)| !field.starts_with('_')) {
            let item = format!("{name}.{field}");
            let same_offset = format!("offsetof({theirs}, {field}) == offsetof({ours}, {field})");
            self.assert(&item, "offset", same_offset);
            self.assert_same(&item, &format!("(({theirs} *)0)->{field}"), ty)?;
            let is_array = matches!(ty, Type::Array(_));
            values.push(if is_array { "{}".into() } else { format!("it.{field}") });
        }
        // A field that we lack can hide in our padding, but not from -Wmissing-field-initializers.
        if values.len() == fields.len() {
            let body = format!("(void)it; return ({theirs}){{ {} }};", values.join(", "));
            self.lines.push(format!("{theirs} all_of_{name}({ours} it) {{ {body} }}"));
        }
        Ok(())
    }

    /// `typeof` keeps each type in one piece, where C would wrap it around a name.
    fn c_type(&self, ty: &Type) -> Result<String> {
        Ok(match ty {
            Type::Path(name) => self.named_type(&text(name))?,
            Type::Ptr(pointer) => {
                let qualifier = if pointer.mutability.is_some() { "" } else { " const" };
                format!("{}{qualifier} *", self.c_type(&pointer.elem)?)
            }
            Type::Array(array) => {
                format!("typeof({}[{}])", self.c_type(&array.elem)?, integer(&array.len)?)
            }
            Type::Tuple(unit) if unit.elems.is_empty() => "void".into(),
            Type::BareFn(function) => {
                let is_plain =
                    text(&function.abi) == r#"extern "C""# && function.variadic.is_none();
                ensure!(is_plain, "cannot check how `{}` is called", text(ty));
                let arguments = function.inputs.iter().map(|argument| self.c_type(&argument.ty));
                let arguments = arguments.collect::<Result<Vec<_>>>()?.join(", ");
                // An empty list would match any arguments.
                let arguments = if arguments.is_empty() { "void" } else { &arguments };
                let result = match &function.output {
                    ReturnType::Type(_, result) => self.c_type(result)?,
                    ReturnType::Default => "void".into(),
                };
                format!("typeof({result} (*)({arguments}))")
            }
            _ => bail!("cannot check the type `{}`", text(ty)),
        })
    }

    /// One of the crate's own types stands for the header's, as it has assertions of its own.
    fn named_type(&self, name: &str) -> Result<String> {
        let Bindings { aliases, opaque, structs, .. } = self.bindings;
        if opaque.iter().any(|it| it == name) {
            return Ok(format!("struct {}", (self.library.c_type)(name)));
        }
        if aliases.iter().any(|(it, _)| it == name) || structs.iter().any(|it| it.name == name) {
            return Ok((self.library.c_type)(name));
        }
        let primitive = match name {
            "bool" => "bool",
            "c_char" => "char",
            "c_int" | "i32" => "int",
            "c_longlong" => "long long",
            "c_uchar" | "u8" => "unsigned char",
            "c_uint" | "u32" => "unsigned int",
            "c_ulonglong" => "unsigned long long",
            "c_ushort" | "u16" => "unsigned short",
            "c_void" => "void",
            "f32" => "float",
            "f64" => "double",
            "i64" => "int64_t",
            "u64" => "uint64_t",
            "usize" => "size_t",
            _ => bail!("cannot check the type `{name}`"),
        };
        Ok(primitive.into())
    }
}
