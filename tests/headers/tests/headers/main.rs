mod bindings;
mod element_types;
mod mistakes;
