//! What an ONNX file says about itself in words. Text that is not UTF-8 never fails a load.

use pillion_protocol::limits;

use crate::facts::Facts;

/// Reckoned for each entry beside its text, for what a message adds.
const ENTRY_BYTES: usize = 32;

#[derive(Default)]
pub struct Labels {
    pub properties: Vec<(String, String)>,
    pub metadata: Vec<(String, String)>,
    /// The keys of the entries that were too large.
    pub left_out: Vec<String>,
}

pub fn read(Facts { model, main, .. }: &Facts) -> Labels {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let properties = [
        ("producer_name", &model.producer_name),
        ("graph_name", &main.name),
        ("graph_description", &main.description),
        ("domain", &model.domain),
        ("description", &model.description),
    ];
    let properties = properties.into_iter().map(|(key, value)| (key.to_owned(), text(value)));
    let properties =
        properties.chain(model.version.map(|version| ("version".into(), version.to_string())));
    let metadata = model.metadata.iter().map(|entry| (text(&entry.key), text(&entry.value)));

    let (mut room, mut left_out) = (limits::METADATA_BYTES, Vec::new());
    let mut fits = |(key, value): &(String, String)| {
        let left = room.checked_sub(key.len() + value.len() + ENTRY_BYTES);
        left_out.extend(left.is_none().then(|| key.chars().take(40).collect()));
        left.inspect(|&left| room = left).is_some()
    };
    let (properties, metadata) =
        (properties.filter(&mut fits).collect(), metadata.filter(&mut fits).collect());
    left_out.truncate(8);
    Labels { properties, metadata, left_out }
}
