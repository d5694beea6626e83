//! A graph for people: as text, or as a Mermaid flowchart.

use pillion_protocol::printable;
use pillion_runtime::pipeline::graph::{Graph, Step, ValueId, Work};

/// Each step in an order that can run, with the tensors that come in.
pub fn text(graph: &Graph) -> Vec<String> {
    let name = |value: ValueId| &graph.values[value].port.name;
    let mut lines: Vec<_> =
        graph.signature.inputs.iter().map(|it| format!("input  {}", it.spec())).collect();
    for step in &graph.steps {
        let each = step.scope.map(|it| format!(", for each part of {}", graph.steps[it].name));
        let condition =
            step.condition.map(|(flag, wanted)| format!(", {} {}", word(wanted), name(flag)));
        let details = [each, condition].map(Option::unwrap_or_default).concat();
        lines.push(format!("step   {}: {}{details}", step.name, what(step)));
        let inputs =
            step.inputs.iter().map(|(input, value)| format!("{} ─▶ {input}", name(*value)));
        let stand_in = |&(own, other): &_| format!("{} ┄▶ {}, if skipped", name(other), name(own));
        let stand_ins = step.otherwise.iter().map(stand_in);
        lines.extend(inputs.chain(stand_ins).map(|line| format!("         {line}")));
    }
    for (port, &value) in graph.signature.outputs.iter().zip(&graph.outputs) {
        let each = if graph.streamed.is_some() { ", in parts" } else { "" };
        lines.push(format!("output {} from {}{each}", port.spec(), name(value)));
    }
    lines.iter().map(|line| printable(line)).collect()
}

pub fn mermaid(title: &str, graph: &Graph) -> Vec<String> {
    let arrow = |value: ValueId, style: &str, label: &str, to: &str| {
        let from =
            graph.values[value].maker.map_or(format!("in{value}"), |step| format!("step{step}"));
        format!("  {from} {style}|\"{}\"| {to}", escape(label))
    };
    let short = |value: ValueId| {
        let value = &graph.values[value];
        let output = value.maker.and(value.port.name.split_once('.'));
        output.map_or(value.port.name.as_str(), |(_, name)| name)
    };
    let mut lines = vec!["flowchart TD".to_owned(), format!("  %% {}", escape(title))];
    let inputs = graph.signature.inputs.iter().enumerate();
    lines.extend(inputs.map(|(at, input)| format!("  in{at}([\"{}\"])", escape(&input.name))));
    let node = |(at, step): (usize, &Step)| {
        format!("step{at}[\"{}: {}\"]", escape(&step.name), escape(&what(step)))
    };
    let within = |scope| {
        graph.steps.iter().enumerate().filter(move |(_, step)| step.scope == scope).map(node)
    };
    lines.extend(within(None).map(|node| format!("  {node}")));
    let has_parts = |&(at, _): &(usize, &Step)| within(Some(at)).next().is_some();
    for (at, source) in graph.steps.iter().enumerate().filter(has_parts) {
        lines.push(format!("  subgraph parts{at}[\"each part of {}\"]", escape(&source.name)));
        lines.extend(within(Some(at)).map(|node| format!("    {node}")));
        lines.push("  end".into());
    }
    for (at, step) in graph.steps.iter().enumerate() {
        let to = format!("step{at}");
        let aside =
            |value, role: &str| arrow(value, "-.->", &format!("{role} {}", short(value)), &to);
        lines.extend(step.inputs.iter().map(|&(_, value)| arrow(value, "-->", short(value), &to)));
        lines.extend(step.condition.map(|(flag, wanted)| aside(flag, word(wanted))));
        lines.extend(step.otherwise.iter().map(|&(_, value)| aside(value, "otherwise")));
    }
    for (at, (port, &value)) in graph.signature.outputs.iter().zip(&graph.outputs).enumerate() {
        let to = format!("out{at}([\"{}\"])", escape(&port.name));
        lines.push(arrow(value, "-->", short(value), &to));
    }
    lines
}

fn what(step: &Step) -> String {
    match &step.work {
        Work::Run { model, is_known: false, .. } => format!("{model} (not checked)"),
        Work::Run { model, streams: true, .. } => format!("{model} (streams)"),
        Work::Run { model, .. } => model.clone(),
        Work::Collect { .. } => "collect".into(),
    }
}

fn word(wanted: bool) -> &'static str {
    if wanted { "when" } else { "unless" }
}

/// No name may end its label, or be taken for markup.
fn escape(text: &str) -> String {
    let is_plain = |character: char| character.is_alphanumeric() || " ._-/()".contains(character);
    text.chars()
        .map(|it| if is_plain(it) { it.into() } else { format!("#{};", u32::from(it)) })
        .collect()
}
