//! .mxr files that someone else compiled for a GPU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pillion::ErrorKind;
use pillion_suite::{OnDevice, assert_fails, on_stand_ins, repository};
use tempfile::TempDir;

use crate::*;

/// `pair` with two rows, for this process's first GPU.
fn save(folder: &Path, name: &str, how: &[&str]) -> PathBuf {
    let mut python = Command::new(repository().join(".venv/bin/python"));
    python
        .arg(repository().join("tests/python/save_mxr.py"))
        .arg(fixture("pair"))
        .arg(folder.join(name));
    assert!(python.args(["2", "gpu"]).args(how).status().unwrap().success());
    folder.join(name)
}

#[test]
fn a_saved_program_runs_with_offload_copy_on_or_off() {
    for rocm in ["6.2.0", "7.2.4"] {
        on_stand_ins(Spec::new(rocm, 2), |rig| {
            let (folder, daemon) = (
                TempDir::new().unwrap(),
                rig.daemon_with(|command| _ = command.env_remove("STAND_IN_FORBID_PAGEABLE")),
            );
            let client = daemon.client();
            fs::copy(fixture("pair"), folder.path().join("pair.onnx")).unwrap();
            for (name, how) in [("pair.mxr", &[][..]), ("pair_b2.mxr", &["offload_copy"])] {
                let model =
                    client.load(save(folder.path(), name, how), &LoadOptions::new()).unwrap();
                assert!(call_pair(&model, 2).unwrap().device.is_some());
                let [x, y] =
                    [(); 2].map(|()| OnDevice::floats(&client, rig.gpus()[1], &[2, 3], &[1.5; 6]));
                let stats = *model
                    .request()
                    .input("a", &x.view)
                    .input("b", &x.view)
                    .output_into("sum", &y.view)
                    .infer()
                    .unwrap()
                    .stats();
                assert_eq!(
                    (y.read(), stats.device, stats.bytes_copied == 0),
                    (vec![3.0; 6], Some(1), how.is_empty())
                );
            }
            assert_eq!(compiles(rig).len(), 2);
        });
    }
}

#[test]
fn one_that_cannot_run_here_is_rebuilt_from_the_onnx_file_beside_it_or_refused() {
    let mut spec = Spec::new("7.1.1", 2);
    spec.gpus[1].arch = "gfx942:sramecc+:xnack-".into();
    on_stand_ins(spec, |rig| {
        let (folder, daemon) = (TempDir::new().unwrap(), rig.daemon(&["--devices", "1"]));
        let (foreign, old) =
            (save(folder.path(), "pair.mxr", &[]), folder.path().join("pair_b8.mxr"));
        let mut bytes = fs::read(&foreign).unwrap();
        let format = bytes.windows(8).position(|window| window == b"version\x07").unwrap() + 7;
        bytes[format] = 5;
        fs::write(&old, bytes).unwrap();

        let (client, cases) =
            (daemon.client(), [(foreign, "compiled for {\"gfx1100\"}"), (old, "format 5")]);
        for (path, reason) in &cases {
            assert_fails(
                client.load(path, &compiled(4)),
                ErrorKind::ModelError,
                &[reason, "put it beside"],
            );
        }
        fs::copy(fixture("pair"), folder.path().join("pair.onnx")).unwrap();
        for (path, reason) in &cases {
            let model = client.load(path, &compiled(4).name("rebuilt")).unwrap();
            assert!(
                model.info().notes[0].contains("built from")
                    && model.info().notes[0].contains(reason)
            );
            assert_eq!(call_pair(&model, 3).unwrap().device, Some(1));
            client.unload("rebuilt").unwrap();
        }
    });
}

#[test]
fn one_of_another_releases_format_is_rebuilt_or_refused() {
    for (rocm, ours, theirs) in [("7.2.4", 7, 8), ("7.14.0", 8, 7)] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            let (folder, daemon) = (TempDir::new().unwrap(), rig.daemon(&[]));
            let (client, path) = (daemon.client(), save(folder.path(), "pair.mxr", &[]));
            let mut bytes = fs::read(&path).unwrap();
            let format = bytes.windows(7).position(|window| window == b"version").unwrap() + 7;
            bytes[format] = theirs;
            fs::write(&path, bytes).unwrap();
            let words = [&*format!("has format {theirs}"), &format!("only format {ours}")];
            assert_fails(client.load(&path, &compiled(1)), ErrorKind::ModelError, &words);

            fs::copy(fixture("pair"), folder.path().join("pair.onnx")).unwrap();
            let model = client.load(&path, &compiled(1)).unwrap();
            assert_eq!(call_pair(&model, 1).unwrap().device, Some(0));
        });
    }
}
