//! `If`, `Loop` and `Scan`.

use super::call::Call;
use super::doubt::{Known, doubt, worst};
use super::expr::{Expr, Kind};
use super::value::{Content, Outcome, Stop, Value};
use crate::proto::Graph;

const DECIDES: Stop = Stop::Mixes("decides once for a whole batch, from its values");
/// Each round forgets something of the values that a loop carries.
const MOST_ROUNDS: usize = 8;

/// Takes inputs through a subgraph, and gives its outputs.
type Enter<'a> = &'a dyn Fn(&Graph, Vec<Known>) -> Vec<Known>;

pub fn apply(call: &Call<'_>, enter: Enter<'_>) -> Outcome<Vec<Known>> {
    match call.op() {
        _ if !call.node.is_standard() => Err(Stop::NoRule),
        "If" => branch(call, enter),
        "Loop" => repeat(call, enter),
        "Scan" if call.opset >= 9 => scan(call, enter),
        _ => Err(Stop::NoRule),
    }
}

fn subgraph<'a>(call: &Call<'a>, name: &str) -> Outcome<&'a Graph> {
    call.node.attribute(name).and_then(|it| it.graph.as_deref()).ok_or(Stop::Unclear)
}

/// A loop over the rows may well keep them apart, but we do not follow it.
fn check_condition(condition: &Value) -> Outcome<()> {
    match condition.rows {
        Some(_) => Err(DECIDES),
        None => condition.is_plain().then_some(()).ok_or(Stop::Unclear),
    }
}

fn branch(call: &Call<'_>, enter: Enter<'_>) -> Outcome<Vec<Known>> {
    check_condition(call.raw(0)?)?;
    let take = |name| Ok(enter(subgraph(call, name)?, Vec::new()));
    match call.constants(0, "").ok().flatten().as_deref() {
        Some([0]) => take("else_branch"),
        Some([_]) => take("then_branch"),
        _ => {
            let join = |(a, b): (Known, Known)| match worst([&a, &b]) {
                Some(doubt) => Err(doubt),
                None => either(&a?, &b?, &[]).map_err(|stop| doubt(call.node, stop)),
            };
            let fails = |outputs: &Vec<Known>| worst(outputs).is_some_and(|it| it.is_failure());
            let (one, other) = (take("then_branch")?, take("else_branch")?);
            Ok(match (fails(&one), fails(&other)) {
                (true, _) => other,
                (_, true) => one,
                _ => one.into_iter().zip(other).map(join).collect(),
            })
        }
    }
}

/// What holds for both. A length of `a` that is among `open` stands for any length already.
fn either(a: &Value, b: &Value, open: &[Expr]) -> Outcome {
    if a == b {
        return Ok(a.clone());
    } else if !(a.is_plain() && b.is_plain()) {
        return Err(Stop::Unclear);
    }
    let rows = (a.rows.is_some() || b.rows.is_some()).then(|| a.common_rows(b)).transpose()?;
    let length = |(a, b): (&Expr, &Expr)| {
        if a == b || open.contains(a) { a.clone() } else { Expr::fresh(Kind::Length) }
    };
    let shapes = a.shape.as_ref().zip(b.shape.as_ref()).filter(|(a, b)| a.len() == b.len());
    let shape = shapes.map(|(a, b)| a.iter().zip(b).map(length).collect());
    Value { shape, rows, content: Content::Data }.checked()
}

/// Runs a body until what is known of the values that it carries holds for every iteration. `step`
/// takes those, and gives the next ones followed by what is stacked. `stack` gives each such output.
fn iterate(
    call: &Call<'_>,
    mut carried: Vec<Value>,
    step: impl Fn(&[Value]) -> Outcome<Vec<Known>>,
    stack: impl Fn(usize, &Value) -> Outcome,
) -> Outcome<Vec<Known>> {
    let mut open = Vec::new();
    for _ in 0..MOST_ROUNDS {
        let outputs = step(&carried)?;
        let (next, stacked) = outputs.split_at_checked(carried.len()).ok_or(Stop::Unclear)?;
        if let Some(doubt) = worst(next) {
            return Ok(vec![Err(doubt); call.node.outputs.len()]);
        }
        let pairs = || carried.iter().zip(next.iter().flatten());
        let wider: Vec<_> =
            pairs().map(|(old, new)| either(old, new, &open)).collect::<Outcome<_>>()?;
        if wider == carried {
            // An open length is that of one iteration, and so says nothing of the last.
            let last = pairs().map(|(old, new)| either(old, new, &[]).map(Ok));
            let stacked = stacked.iter().enumerate().map(|(at, it)| match it {
                Ok(value) => stack(at, &value.data()?).map(Ok),
                Err(doubt) => Ok(Err(doubt.clone())),
            });
            return last.chain(stacked).collect();
        }
        let lengths = |values: &[Value]| {
            values.iter().flat_map(|it| it.shape.clone()).flatten().collect::<Vec<_>>()
        };
        let before = lengths(&carried);
        open.extend(lengths(&wider).into_iter().filter(|length| !before.contains(length)));
        carried = wider;
    }
    Err(Stop::Unclear)
}

fn stacked(value: &Value, axis: i64, length: Expr) -> Outcome {
    if value.shape.is_none() { Ok(Value::default()) } else { value.with_new_axis(axis, length) }
}

fn repeat(call: &Call<'_>, enter: Enter<'_>) -> Outcome<Vec<Known>> {
    call.inputs.iter().take(2).flatten().try_for_each(|it| check_condition(it))?;
    let (body, scalar) = (subgraph(call, "body")?, Value::filled(Vec::new())?);
    let carried =
        (2..call.inputs.len()).map(|slot| call.raw(slot).cloned()).collect::<Outcome<_>>()?;
    let step = |carried: &[Value]| {
        let inputs =
            [&scalar, &Value::default()].into_iter().chain(carried).cloned().map(Ok).collect();
        let outputs = enter(body, inputs);
        match outputs.split_first().ok_or(Stop::Unclear)? {
            (Ok(condition), others) => check_condition(condition).map(|()| others.to_vec()),
            (Err(doubt), others) => Ok(vec![Err(doubt.clone()); others.len()]),
        }
    };
    let iterations = Expr::fresh(Kind::Length);
    iterate(call, carried, step, |_, value| stacked(value, 0, iterations.clone()))
}

fn scan(call: &Call<'_>, enter: Enter<'_>) -> Outcome<Vec<Known>> {
    let scanned = usize::try_from(call.int("num_scan_inputs", 0)).map_err(|_| Stop::Unclear)?;
    let first = call.inputs.len().checked_sub(scanned).ok_or(Stop::Unclear)?;
    let axis = |name, at: usize| call.ints(name).and_then(|all| all.get(at).copied()).unwrap_or(0);
    let slice = |at| {
        let input = call.data(first + at)?;
        // A scan over the rows may well keep them apart too.
        input.without(&[input.axis(axis("scan_input_axes", at))?]).map_err(|_| Stop::Unclear)
    };
    let slices: Vec<_> = (0..scanned).map(slice).collect::<Outcome<_>>()?;
    let (body, carried) =
        (subgraph(call, "body")?, (0..first).map(|slot| call.data(slot)).collect::<Outcome<_>>()?);
    let iterations = call.raw(first)?.length(call.raw(first)?.axis(axis("scan_input_axes", 0))?)?;
    let step = |carried: &[Value]| {
        Ok(enter(body, carried.iter().chain(&slices).cloned().map(Ok).collect()))
    };
    iterate(call, carried, step, |at, value| {
        stacked(value, axis("scan_output_axes", at), iterations.clone())
    })
}
