//! MIGraphX after ROCm 7.2.

use std::fs;

use pillion_suite::on_stand_ins;

use crate::*;

#[test]
fn newer_releases_serve_and_replay_and_so_does_an_unknown_one() {
    for rocm in ["7.14.0", "10.1.0", "10.9.0"] {
        on_stand_ins(Spec::new(rocm, 1), |rig| {
            let daemon = rig.daemon(&[]);
            let (_client, model) = daemon.load("pair", compiled(1));
            assert_eq!(model.info().engine, "migraphx");
            until_replayed(|| call_pair(&model, 1));
        });
    }
}

#[test]
fn migraphx_is_found_among_the_extras_of_rocm_10() {
    on_stand_ins(Spec::new("10.1.0", 1), |rig| {
        let (rocm, library) = (rig.machine().folder(), "lib/libmigraphx_c.so.3");
        fs::create_dir_all(rocm.join("extras-10/lib")).unwrap();
        fs::rename(rocm.join(library), rocm.join("extras-10").join(library)).unwrap();
        let daemon = rig.daemon(&[]);
        let (_client, model) = daemon.load("pair", compiled(1));
        assert_eq!(call_pair(&model, 1).unwrap().device, Some(0));
    });
}
