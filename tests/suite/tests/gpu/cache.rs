//! Compiled programs on disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use pillion_suite::{PATIENCE, built, cached_programs, on_stand_ins};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use stand_in_machine::Machine;
use tempfile::TempDir;

use crate::*;

fn start(rig: &Rig, cache: &Path) -> Daemon {
    rig.daemon(&["--cache-dir", cache.to_str().unwrap()])
}

/// Gives what it printed, to either stream.
fn compile(rig: &Rig, cache: &Path, model: &str, flags: &[&str]) -> (bool, String) {
    let output = rig
        .command(&["compile"])
        .arg(fixture(model))
        .arg("--cache-dir")
        .arg(cache)
        .args(flags)
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_hundred_random_sizes_take_one_compile_for_each_bucket_and_a_restart_takes_none() {
    on_stand_ins(Spec::new("7.1.1", 2), |rig| {
        let (cache, mut random) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(3));
        for _ in 0..2 {
            let daemon = start(rig, cache.path());
            let (_client, model) =
                daemon.load("double", LoadOptions::new().max_batch(4).pad(1, &[16, 32, 64]));
            (0..100).for_each(|_| {
                _ = call_double(&model, random.usize(1..10), random.usize(1..=64)).unwrap()
            });
            assert_eq!(daemon.await_programs("double")["ready"].as_array().unwrap().len(), 3 * 3);
            assert_eq!(compiles(rig).len(), 3 * 3);
        }
    });
}

#[test]
fn a_damaged_entry_is_rebuilt_and_the_others_are_kept() {
    on_stand_ins(one_gpu(), |rig| {
        let cache = TempDir::new().unwrap();
        start(rig, cache.path()).load("pair", compiled(4));
        let before = cached_programs(cache.path());
        let mut flipped = fs::read(&before[0]).unwrap();
        *flipped.last_mut().unwrap() ^= 1;
        fs::write(&before[0], flipped).unwrap();
        fs::write(&before[1], "").unwrap();

        let daemon = start(rig, cache.path());
        let (_client, model) = daemon.load("pair", compiled(4));
        [1, 2, 4].iter().for_each(|&rows| _ = call_pair(&model, rows).unwrap());
        assert_eq!((compiles(rig).len(), cached_programs(cache.path())), (3 + 2, before));
        assert!(daemon.log().contains("damaged"));
    });
}

#[test]
fn a_cache_filled_ahead_works_as_a_read_only_copy() {
    on_stand_ins(one_gpu(), |rig| {
        let (original, copy) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        let flags = ["--max-batch", "2", "--shape", "1,5", "--shape", "x=1,6"];
        for new in [4, 0] {
            let (succeeded, text) = compile(rig, original.path(), "double", &flags);
            assert!(
                succeeded
                    && text.contains(&format!("4 programs are in the cache, {new} of them new")),
                "{text}"
            );
        }
        fs::rename(original.path().join("v1"), copy.path().join("v1")).unwrap();
        fs::set_permissions(copy.path().join("v1"), fs::Permissions::from_mode(0o555)).unwrap();
        let daemon = rig.daemon_with(|command| {
            // Root would write there all the same. Anyone else fails in this call, harmlessly.
            let obey_modes =
                || remove_capability_from_bounding_set(CapabilitySet::DAC_OVERRIDE).or(Ok(()));
            // SAFETY: it makes one system call.
            unsafe { command.arg("--cache-dir").arg(copy.path()).pre_exec(obey_modes) };
        });
        let (_client, model) = daemon.load("double", LoadOptions::new().max_batch(2));
        for (rows, length) in [(1, 5), (2, 6)] {
            call_double(&model, rows, length).unwrap();
            pillion_suite::eventually("its program answers", || {
                call_double(&model, rows, length).unwrap().fallback.is_none()
            });
        }
        assert_eq!(compiles(rig).len(), 4);

        call_pair(&daemon.load("pair", compiled(1)).1, 1).unwrap();
        assert!(daemon.log().contains("not kept for the next start"));
        fs::set_permissions(copy.path().join("v1"), fs::Permissions::from_mode(0o755)).unwrap();
    });
}

#[test]
fn compile_says_what_it_lacks() {
    on_stand_ins(one_gpu(), |rig| {
        let cache = TempDir::new().unwrap();
        let fails = |cache: &Path, model, flags: &[&str], words: &str| {
            let (succeeded, text) = compile(rig, cache, model, flags);
            assert!(!succeeded && text.contains(words), "{text}");
        };
        fails(cache.path(), "double", &[], "set `pad`, or give each shape");
        fails(cache.path(), "double", &["--shape", "1,2,3"], "does not take float32 [1, 2, 3]");
        fails(cache.path(), "double", &["--shape", "z=1,2"], "no input \"z\"");
        fails(cache.path(), "pair", &["--devices", "5"], "compiling needs a GPU");
        fails(Path::new("/proc/pillion"), "pair", &[], "cannot write to the cache");
        assert!(compile(rig, cache.path(), "nonzero", &[]).1.contains("nothing to compile"));
        assert_eq!(compiles(rig).len(), 0);
    });
}

#[test]
fn each_architecture_gets_programs_of_its_own() {
    let mut spec = Spec::new("7.1.1", 3);
    spec.gpus[2].arch = "gfx942:sramecc+:xnack-".into();
    on_stand_ins(spec, |rig| {
        let daemon = rig.daemon(&[]);
        daemon.load("pair", compiled(1));
        assert_eq!(
            (compiles(rig).len(), &daemon.model_status("pair")["instances"]),
            (2, &3.into())
        );
    });
}

#[test]
fn gpus_that_differ_in_compute_units_share_no_program() {
    let mut spec = Spec::new("7.2.4", 3);
    spec.gpus[2].compute_units = 42;
    on_stand_ins(spec, |rig| {
        rig.daemon(&[]).load("pair", compiled(1));
        assert_eq!(compiles(rig).len(), 2);
    });
}

/// Whether `pillion compile`, so adjusted, finds its program in the cache.
fn is_cached(rig: &Rig, cache: &Path, adjust: impl FnOnce(&mut Command) -> &mut Command) -> bool {
    let mut command = rig.command(&["compile", "--max-batch", "1", "--cache-dir"]);
    let output = adjust(command.arg(cache).arg(fixture("pair"))).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap().contains("0 of them new")
}

#[test]
fn a_copy_of_the_cache_serves_its_own_patch_release_and_no_other() {
    on_stand_ins(Spec::new("7.2.2", 1), |rig| {
        let (cache, library) = (TempDir::new().unwrap(), built("libstand_in_hip.so"));
        let is_cached_on = |rocm| {
            let machine = Machine::create(&Spec::new(rocm, 1), library.parent().unwrap());
            is_cached(rig, cache.path(), |command| command.envs(machine.environment()))
        };
        assert_eq!(["7.2.2", "7.2.2", "7.2.3"].map(is_cached_on), [false, true, false]);
    });
}

#[test]
fn a_variable_or_a_setting_that_can_change_a_program_gets_one_of_its_own() {
    on_stand_ins(one_gpu(), |rig| {
        let cache = TempDir::new().unwrap();
        let with = |name| is_cached(rig, cache.path(), |command| command.env(name, "1"));
        assert_eq!(
            ["MIGRAPHX_TRACE_COMPILE", "MIGRAPHX_GPU_COMPILE_PARALLEL"].map(with),
            [false, true]
        );
        assert_eq!(["MIGRAPHX_GPU_OPTIMIZE", "MIGRAPHX_OF_A_LATER_RELEASE"].map(with), [false; 2]);
        let with = |flag| is_cached(rig, cache.path(), |command| command.arg(flag));
        assert_eq!(["--nhwc=true", "--nhwc=false", "--fuse-attention=false"].map(with), [false; 3]);
    });
}

#[test]
fn a_model_of_one_row_is_compiled_for_batches_and_apart_from_its_original() {
    on_stand_ins(one_gpu(), |rig| {
        for name in ["one_row", "one_row_external"] {
            let cache = TempDir::new().unwrap();
            let (_, said) = compile(rig, cache.path(), name, &["--max-batch", "1"]);
            assert!(said.contains("1 of them new") && !said.contains("was freed"), "{said}");
            let (_, said) = compile(rig, cache.path(), name, &["--max-batch", "2"]);
            assert!(said.contains("2 of them new") && said.contains("was freed"), "{said}");

            let (before, daemon) = (compiles(rig).len(), start(rig, cache.path()));
            let (_client, model) = daemon.load(name, compiled(2).max_wait(PATIENCE));
            let pending = [[1_f32, 2., 3.], [0., 1., 0.]].map(|x| {
                model.request().input("x", Input::slice(&[1, 3, 1], &x)).submit().unwrap()
            });
            for (pending, expected) in pending.into_iter().zip([[17., 19.], [10., 21.]]) {
                let response = pending.wait().unwrap();
                assert_eq!(floats(&response, "y"), expected);
                assert_eq!((response.stats().batch_size, response.stats().fallback), (2, None));
            }
            assert_eq!((&*model.info().engine, compiles(rig).len()), ("migraphx", before));
        }
    });
}
