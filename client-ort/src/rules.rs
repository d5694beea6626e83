//! What is shared and what stays in process. Python's session reads the same file.

use std::sync::LazyLock;

use serde_json::Value;

static RULES: LazyLock<Value> = LazyLock::new(|| {
    let text = include_str!("../../client-py/python/pillion/_ort/rules.json");
    serde_json::from_str(text).expect("rules.json is JSON")
});

/// One of its lists and tables.
pub fn get(rule: &str) -> &'static Value {
    RULES.get(rule).expect("rules.json has each rule that is asked for")
}

pub fn names(rule: &str) -> impl Iterator<Item = &'static str> + use<> {
    get(rule).as_array().into_iter().flatten().filter_map(Value::as_str)
}

pub fn lists(rule: &str, name: &str) -> bool {
    names(rule).any(|listed| listed == name)
}

pub fn cannot_honour(what: &str) -> String {
    format!("a shared model cannot honour {what}")
}
