//! `make bench-gpu` must work on the day that there is a GPU, so it runs here on stand-ins.

use std::collections::BTreeSet;
use std::process::Command;

use pillion_suite::on_each_gpu;

fn bench() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pillion-bench"));
    command.arg("gpu");
    command
}

fn printed_by(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn on_stand_ins_both_sides_agree_and_no_figure_is_given() {
    on_each_gpu(|rig| {
        let Some(machine) = rig.stand_ins() else { return };
        let on_rig = rig.command(&[]);
        let variables = on_rig.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let printed = printed_by(bench().envs(variables).env("PILLION_TEST_GPU", &rig.api));
        assert_eq!(printed.matches("the answers agree; stand-ins give no figures").count(), 4);
        assert!(!printed.contains("µs"), "{printed}");

        let sessions = machine.events_at("create_session").into_iter();
        let options: BTreeSet<_> =
            sessions.map(|session| session.detail.contains("use_tf32=1")).collect();
        assert_eq!(options.len(), usize::from(rig.api == "cuda"), "{options:?}");
    });
}

#[test]
fn with_no_gpu_it_is_skipped() {
    assert!(printed_by(bench().env_remove("PILLION_TEST_GPU")).starts_with("skipped"));
}
