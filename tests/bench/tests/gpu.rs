//! `make bench-gpu` must work on the day that there is a GPU, so it runs here on stand-ins.

use std::collections::BTreeSet;
use std::process::{Command, Output};

use pillion_suite::{built, on_each_gpu, repository};
use stand_in_machine::Event;
use tempfile::TempDir;

fn bench() -> Command {
    let mut command = Command::new(built("pillion-bench"));
    command.arg("gpu");
    command
}

fn printed_by(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(status.success(), "{stdout}{stderr}");
    stdout.into_owned()
}

#[test]
fn on_stand_ins_each_case_checks_its_answers_and_gives_no_figure() {
    on_each_gpu(|rig| {
        let Some(machine) = rig.stand_ins() else { return };
        // One release of ROCm is enough for so many processes.
        if machine.spec().release().0 < 7 {
            return;
        }
        let models = TempDir::new().unwrap();
        let mut write = Command::new(repository().join(".venv/bin/python"));
        write.arg(repository().join("tests/bench/gpu/write_models.py"));
        printed_by(write.arg(models.path()).arg("--tiny"));

        let on_rig = rig.command(&[]);
        let variables = on_rig.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let mut bench = bench();
        bench.arg(models.path()).envs(variables).env("PILLION_TEST_GPU", &rig.api);
        let printed = printed_by(bench.env("XDG_RUNTIME_DIR", models.path()).arg("minilm"));
        assert_eq!(printed.matches("the answers agree; stand-ins give no figures").count(), 4);
        assert!(!printed.contains("µs"), "{printed}");
        for line in [
            "the peer: in process, bound, replayed",
            "pillion's calls: replayed 100.0%",
            "under pillion run: replayed 100.0%",
        ] {
            assert!(printed.contains(line), "{printed}");
        }

        if rig.api == "cuda" {
            let sessions = machine.events_at("create_session");
            let processes_with = |options: [&str; 2]| {
                let has = |event: &&Event| options.iter().all(|it| event.detail.contains(it));
                sessions.iter().filter(has).map(|event| event.pid).collect::<BTreeSet<_>>().len()
            };
            let replaying = processes_with(["cuda_graph=1", "use_tf32=1"]);
            assert_eq!(replaying, 1 + 2 + 3, "the peers of `bound`, `processes` and `floods`");
            let peers = processes_with(["cuda_graph=", "use_tf32=1"]);
            assert_eq!(peers, replaying + 2, "with the plain ones of `processes`");
            assert!(processes_with(["", "use_tf32=1"]) >= peers + 4, "and each case's daemon");
        }

        // With the rows of the output in another order, every answer is wrong.
        let answers = models.path().join("minilm/states.bin");
        let mut rows = std::fs::read(&answers).unwrap();
        rows.rotate_left(32 * size_of::<f32>());
        std::fs::write(answers, rows).unwrap();
        let stderr = bench.args(["bound", "processes"]).output().unwrap().stderr;
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(stderr.matches("the CPU gives").count() >= 2, "{stderr}");
        assert!(stderr.contains("these failed: bound minilm, processes minilm"), "{stderr}");
    });
}

#[test]
fn cases_and_models_can_be_chosen() {
    let listed = |words: &[&str]| printed_by(bench().args(["models", "--list"]).args(words));
    assert_eq!(listed(&[]).lines().count(), 12);
    assert_eq!(listed(&["floods", "resnet", "bound"]), "bound resnet\nfloods resnet\n");
    assert!(!bench().args(["models", "vgg"]).output().unwrap().status.success());
}

#[test]
fn with_no_gpu_it_is_skipped() {
    assert!(
        printed_by(bench().arg("models").env_remove("PILLION_TEST_GPU")).starts_with("skipped")
    );
}
