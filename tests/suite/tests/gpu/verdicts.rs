//! No compiled program serves until it has answered as ONNX Runtime does.

use std::fs;
use std::path::Path;

use pillion::{ErrorKind, Fallback};
use pillion_suite::{assert_fails, cached_programs, on_stand_ins};
use stand_in_machine::{Action, Rule};
use tempfile::TempDir;

use crate::*;

const WRONG: [&str; 3] = ["answers differently", "output \"sum\" differs in", "by up to 1.0e0"];

fn miscompile(rows: &str) -> Rule {
    Rule::new("miscompile", Action::Fail).containing(rows)
}

fn start(rig: &Rig, cache: &Path) -> Daemon {
    rig.daemon(&["--cache-dir", cache.to_str().unwrap()])
}

#[test]
fn one_wrong_program_leaves_the_model_to_the_cpu_and_a_restart_compiles_nothing() {
    on_stand_ins(one_gpu(), |rig| {
        let (_rule, cache) =
            (rig.machine().inject(miscompile("rows=several")), TempDir::new().unwrap());
        for _ in 0..2 {
            let daemon = start(rig, cache.path());
            let (_client, model) = daemon.load("pair", LoadOptions::new().max_batch(4));
            let programs = daemon.await_programs("pair");
            let problem = programs["problems"][0].as_str().unwrap();
            assert!(WRONG.iter().all(|words| problem.contains(words)), "{problem}");
            assert_eq!(programs["ready"], serde_json::json!([]));
            for rows in [1, 2, 4, 1, 1, 1] {
                assert_eq!(call_pair(&model, rows).unwrap().fallback, Some(Fallback::Cpu));
            }
            assert_eq!(compiles(rig).len(), 2);
            let shown = daemon.command(&["status"]).output().unwrap().stdout;
            assert!(String::from_utf8(shown).unwrap().contains(problem));
        }
    });
}

#[test]
fn where_migraphx_was_asked_for_it_is_refused_unless_the_check_is_off() {
    on_stand_ins(one_gpu(), |rig| {
        let _rule = rig.machine().inject(miscompile("rows=several"));
        let daemon = rig.daemon(&["--engine", "migraphx"]);
        let load = |options| daemon.client().load(fixture("pair"), &options);
        assert_fails(load(compiled(2)), ErrorKind::ModelError, &WRONG);
        let unchecked = load(compiled(2).set("check_answers", "false")).unwrap();
        assert_eq!(call_pair(&unchecked, 1).unwrap().device, Some(0));
        // The program that this has left in the cache is not taken on trust.
        assert_fails(load(compiled(2)), ErrorKind::ModelError, &WRONG);
    });
}

#[test]
fn the_tolerance_follows_the_precision_and_check_shows_the_gap() {
    on_stand_ins(one_gpu(), |rig| {
        let (_rule, cache) = (rig.machine().inject(miscompile("")), TempDir::new().unwrap());
        let check = |flags: &[&str]| {
            let mut command =
                rig.command(&["check", "--cache-dir", cache.path().to_str().unwrap()]);
            command.arg(fixture("detector")).args(flags).env("STAND_IN_MISCOMPILED_BY", "0.02");
            let output = command.output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            (output.status.success(), text)
        };
        for (flags, succeeds, words) in [
            (&["--precision", "fp16"][..], true, "is within 2.0e-2"),
            (&[], true, "the CPU would serve it"),
            (&["--engine", "migraphx"], false, "by up to 2.0e-2"),
        ] {
            let (succeeded, text) = check(flags);
            assert!(succeeded == succeeds && text.contains(words), "{text}");
        }
    });
}

#[test]
fn a_program_in_the_cache_with_no_verdict_or_with_anothers_is_built_again() {
    on_stand_ins(one_gpu(), |rig| {
        let cache = TempDir::new().unwrap();
        start(rig, cache.path()).load("pair", compiled(4));
        let files = cache.path().join("v1").read_dir().unwrap().map(|it| it.unwrap().path());
        let verdicts: Vec<_> = files.filter(|it| it.extension().unwrap() == "json").collect();
        fs::rename(&verdicts[0], &verdicts[1]).unwrap();
        start(rig, cache.path()).load("pair", compiled(4));
        assert_eq!(compiles(rig).len(), 3 + 2);
    });
}

#[test]
fn a_program_that_came_compiled_is_held_to_the_onnx_file_beside_it() {
    on_stand_ins(one_gpu(), |rig| {
        let (_rule, folder) = (rig.machine().inject(miscompile("")), TempDir::new().unwrap());
        let daemon = start(rig, folder.path());
        daemon.load("pair", compiled(1).set("check_answers", "false"));
        let made = cached_programs(folder.path()).remove(0);
        let path = folder.path().join("saved.mxr");
        fs::copy(made, &path).unwrap();
        let load = || daemon.client().load(&path, &LoadOptions::new());
        assert!(load().unwrap().info().notes.join(" ").contains("its answers are not checked"));
        fs::copy(fixture("pair"), path.with_extension("onnx")).unwrap();
        assert_fails(load(), ErrorKind::ModelError, &WRONG);
    });
}

#[test]
fn what_was_compiled_without_onnx_runtime_says_so_and_is_checked_once_that_is_there() {
    on_stand_ins(one_gpu(), |rig| {
        let (_rule, cache) = (rig.machine().inject(miscompile("")), TempDir::new().unwrap());
        let lacking = rig.daemon_with(|command| {
            command.env("ORT_DYLIB_PATH", "/nowhere").arg("--cache-dir").arg(cache.path());
        });
        lacking.load("pair", compiled(1));
        assert!(notes(&lacking, "pair").contains("its answers are not checked"));
        let refused = start(rig, cache.path()).client().load(fixture("pair"), &compiled(1));
        assert_fails(refused, ErrorKind::ModelError, &WRONG);
    });
}
