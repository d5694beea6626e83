//! What is refused when a pipeline loads, and `pillion check`.

use pillion::ErrorKind::{InvalidRequest, NotFound};
use pillion::LoadOptions;
use pillion_suite::fixture;

use crate::*;

#[test]
fn a_fault_names_its_step() {
    let daemon = Daemon::start(&[]);
    let client = daemon.client();
    for name in ["double", "sum", "lookup", "pair"] {
        daemon.load(name, LoadOptions::new());
    }
    let _serving = generator(&client, "parts");
    let load = |steps: &str| {
        client.load_pipeline("p", &format!("inputs = ['x']\noutputs.y = 'a.y'\n[steps]\n{steps}"))
    };
    let double =
        |name: &str, from: &str| format!("{name} = {{ model = 'double', inputs.x = '{from}' }}\n");
    let (a, parts) = (double("a", "x"), "parts.inputs.x = 'x'\n");
    for (steps, words) in [
        (
            double("a", "b.y") + &double("b", "c.y") + &double("c", "b.y"),
            "step \"b\": it is in a cycle: b waits for c waits for b",
        ),
        ("a = { model = 'p', inputs.x = 'x' }".into(), "step \"a\": it is in a cycle: p uses p"),
        (double("a", "z"), "step \"a\": there is no tensor \"z\""),
        (double("a", "b.z") + &double("b", "x"), "step \"a\": there is no tensor \"b.z\""),
        (double("b", "x"), "output \"y\": there is no tensor \"a.y\""),
        (
            "a.model = 'double'".into(),
            "step \"a\": the model's input \"x\" float32 [-1, -1] is given no tensor",
        ),
        (
            "a = { model = 'double', inputs = { x = 'x', z = 'x' } }".into(),
            "step \"a\": the model has no input \"z\"",
        ),
        (
            a.clone() + "lookup.inputs.ids = 'a.y'",
            "step \"lookup\": the model takes \"ids\" int64 [-1, -1], but is given \"a.y\" float32",
        ),
        (a.clone() + "lookup.inputs.ids = 'x'", "step \"lookup\": the model takes \"ids\" int64"),
        (
            double("a", "sum.y") + "sum.inputs.x = 'x'",
            "step \"a\": the model takes \"x\" float32 [-1, -1], but is given \"sum.y\" float32 [-1]",
        ),
        (
            a.clone()
                + "b = { model = 'pair', inputs = { a = 'x', b = 'x' } }\npair.inputs = { a = 'x', b = 'b.mixed' }",
            "[-1, 3], but is given \"b.mixed\" float32 [-1, 2]",
        ),
        (
            a.clone() + "b = { model = 'sum', inputs.x = 'x', when = 'x', otherwise.y = 'x' }",
            "step \"b\": otherwise: \"x\" float32 [-1, -1] cannot stand in",
        ),
        (
            a.clone() + "b = { model = 'sum', inputs.x = 'x', when = 'x', unless = 'x' }",
            "step \"b\": expected `when` or `unless`",
        ),
        (a.clone() + "b.collect.y = 'a.y'", "step \"b\": \"a.y\" comes from no stream"),
        (a.clone() + "'b.c'.model = 'sum'", "no dot"),
        (a.clone() + "b.modle = 'sum'", "did you mean `model`"),
        (
            format!("{parts}a = {{ model = 'parts', inputs.x = 'parts.y' }}"),
            "step \"a\": it streams, and would do so for each part",
        ),
        (
            format!(
                "{parts}a = {{ model = 'parts', inputs.x = 'x' }}\npair.inputs = {{ a = 'a.y', b = 'parts.y' }}"
            ),
            "cannot be paired",
        ),
        (
            format!("{parts}a.collect.y = 'parts.y'\npair.inputs = {{ a = 'a.y', b = 'parts.y' }}"),
            "what is collected from it",
        ),
    ] {
        assert_fails(load(&steps), InvalidRequest, &[words]);
    }
    assert_fails(load("a.inputs.x = 'x'"), NotFound, &["step \"a\": no model is called \"a\""]);
    assert_fails(client.model("p"), NotFound, &[]);

    client.load_pipeline("p0", &chain(&["double"])).unwrap();
    let nest = |depth: usize| {
        client.load_pipeline(&format!("p{depth}"), &chain(&[&format!("p{}", depth - 1)]))
    };
    (1..8).for_each(|depth| drop(nest(depth).unwrap()));
    assert_fails(nest(8), InvalidRequest, &["at most 8 deep"]);
    assert_fails(
        client.load_pipeline("p0", &chain(&["p1"])),
        InvalidRequest,
        &["p0 uses p1 uses p0"],
    );
    assert_eq!(call(&client.model("p7").unwrap(), &[1.]), [2.]);
}

#[test]
fn check_draws_the_graph_with_no_daemon() {
    let folder = tempfile::tempdir().unwrap();
    let check = |steps: &str, flags: &[&str]| {
        let models = format!(
            "models.double.path = {:?}\nmodels.sum.path = {:?}",
            fixture("double"),
            fixture("sum")
        );
        let text = format!(
            "{models}\n[pipelines.p]\ninputs = ['x']\noutputs.y = 'all.y'\n[pipelines.p.steps]\n{steps}"
        );
        std::fs::write(folder.path().join("pillion.toml"), text).unwrap();
        let mut command = std::process::Command::new(pillion_suite::program());
        command.env("ORT_DYLIB_PATH", pillion_suite::onnxruntime_library()).current_dir(&folder);
        let output = command.args(["check", "pillion.toml"]).args(flags).output().unwrap();
        let shown = if output.status.success() { output.stdout } else { output.stderr };
        (output.status.code().unwrap(), String::from_utf8(shown).unwrap())
    };
    let steps = "'a\"]b' = { model = 'crop', inputs.x = 'x' }\n\
                 double = { inputs.x = 'a\"]b.y', when = 'x' }\nall.collect.y = 'double.y'";
    let (status, text) = check(steps, &[]);
    let drawing = "p is a pipeline\n  input  \"x\" any type of any shape\n  step   a\"]b: crop (not checked)\n           \
                   x ─▶ x\n  step   double: double, when x\n           a\"]b.y ─▶ x\n  step   all: collect\n           \
                   double.y ─▶ y\n  output \"y\" float32 [-1, -1] from all.y\n";
    assert!(status == 0 && text.ends_with(drawing), "{text}");
    let (status, chart) = check(steps, &["--graph", "mermaid"]);
    let lines = [
        "step0[\"a#34;#93;b: crop (not checked)\"]",
        "step0 -->|\"y\"| step1",
        "in0 -.->|\"when x\"| step1",
    ];
    assert!(
        status == 0
            && chart.starts_with("flowchart TD\n")
            && lines.iter().all(|it| chart.contains(it)),
        "{chart}"
    );

    let (status, error) =
        check("sum.inputs.x = 'x'\nall = { model = 'double', inputs.x = 'sum.y' }", &[]);
    assert!(
        status == 1 && error.contains("pipeline \"p\": step \"all\": the model takes"),
        "{error}"
    );
}

#[test]
fn a_bad_configuration_is_refused_whole() {
    let daemon = Daemon::configured("");
    for (text, words) in [
        (format!("[pipelines.p]\n{}", chain(&["p"])), "p uses p"),
        (
            format!("[pipelines.p]\n{}", chain(&["f"]).replace("= 'x' }", "= 'z' }")),
            "step \"s1\": there is no tensor",
        ),
        (
            format!("[providers.p]\ncommand = ['true']\n[pipelines.p]\n{}", chain(&["f"])),
            "line 1: the name \"p\" is taken in line 3",
        ),
        (
            "[providers.f]\ncommand = 'python steps.py'".into(),
            "line 2: `command = 'python steps.py'`: expected a program",
        ),
    ] {
        assert!(!daemon.reconfigure(&text));
        assert!(daemon.log().replace("\\\"", "\"").contains(words), "{words}");
    }
}
