//! Clients of other users, against each rule. tests/python/test_containers.py has other namespaces.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;

use pillion::ErrorKind::{ModelError, NotFound, PermissionDenied};
use pillion::{Client, ConnectOptions, DType, Input, LoadOptions, Offer};
use pillion_protocol::{body, wire};
use pillion_suite::{Daemon, NamedMemory, assert_fails, fixture};
use rustix::process::{Gid, Uid};
use rustix::thread::{
    UnshareFlags, set_thread_groups, set_thread_res_gid, set_thread_res_uid, unshare_unsafe,
};
use serde_json::Value;

use crate::{floats, full_batches, submit_row};
use pillion_suite::raw::{Raw, frame};

const ALICE: u32 = 4001;
const BOB: u32 = 4002;
const VIDEO: u32 = 4100;

fn is_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        assert!(std::env::var_os("CI").is_none(), "CI must run as root");
        eprintln!("skipped: only root can act as two users");
    }
    is_root
}

/// `None` where this process cannot become other users.
fn start(config: &str) -> Option<Daemon> {
    is_root().then(|| Daemon::configured(config)).inspect(|daemon| set_mode(daemon.folder(), 0o755))
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// The kernel keeps credentials for each thread. Only Alice is in `VIDEO`.
fn as_user<T: Send>(uid: u32, action: impl FnOnce() -> T + Send) -> T {
    let become_user = || {
        let (user, group) = (Uid::from_raw(uid), Gid::from_raw(uid));
        set_thread_groups(&[Gid::from_raw(if uid == ALICE { VIDEO } else { uid })]).unwrap();
        set_thread_res_gid(group, group, group).unwrap();
        set_thread_res_uid(user, user, user).unwrap();
        action()
    };
    std::thread::scope(|scope| scope.spawn(become_user).join().unwrap())
}

fn connect(daemon: &Daemon, uid: u32) -> pillion::Result<Client> {
    let options = ConnectOptions::new().socket(daemon.socket()).name(format!("client of {uid}"));
    as_user(uid, || options.connect())
}

fn register_by_name(memory: &NamedMemory) -> Vec<u8> {
    frame(3, |builder| {
        let name = wire::NamedMemoryArgs { name: Some(builder.create_string(&memory.name())) };
        let memory = Some(wire::NamedMemory::create(builder, &name).as_union_value());
        body!(
            builder,
            RegisterRegion,
            RegisterRegionArgs {
                region: 1,
                memory_type: wire::Memory::NamedMemory,
                memory,
                offset: 0,
                size: 64
            }
        )
    })
}

fn status(client: &Client) -> Value {
    serde_json::from_str(&client.status_json().unwrap()).unwrap()
}

#[test]
fn only_the_daemons_user_connects_until_the_mode_or_group_says_otherwise() {
    let Some(daemon) = start("") else { return };
    let admitted = || {
        [ALICE, BOB].map(|uid| {
            connect(&daemon, uid)
                .map_err(|error| assert_eq!(error.kind(), PermissionDenied))
                .is_ok()
        })
    };
    assert_eq!(admitted(), [false, false]);
    for (config, expected) in [
        ("socket_group = 4100", [true, false]),
        ("socket_mode = '666'", [true, true]),
        ("", [false, false]),
    ] {
        assert!(daemon.reconfigure(config));
        assert_eq!(admitted(), expected, "{config}");
    }
}

#[test]
fn a_user_calls_and_sees_only_its_models_and_new_rules_reach_open_connections() {
    let rules = "socket_mode = '666'\nusers.'*'.models = []\ngroups.4100.models = ['doub*']";
    let Some(daemon) = start(rules) else { return };
    daemon.load("double", LoadOptions::new());
    daemon.load("echo", LoadOptions::new());
    let [alice, bob] = [ALICE, BOB].map(|uid| connect(&daemon, uid).unwrap());
    let model = alice.model("double").unwrap();
    assert_eq!(floats(&submit_row(&model, &[1.]).wait().unwrap(), "y"), [2.]);
    for (client, name) in [(&alice, "echo"), (&alice, "absent"), (&bob, "double")] {
        assert_fails(client.model(name), PermissionDenied, &[name]);
    }
    assert_fails(alice.model("doubt"), NotFound, &["has [\"double\"]"]);
    assert!(!alice.status_json().unwrap().contains("echo"));

    assert!(daemon.reconfigure(&format!("{rules}\nusers.4001.models = ['echo']")));
    assert_fails(submit_row(&model, &[1.]).wait(), PermissionDenied, &["user 4001"]);
    alice.model("echo").unwrap();
}

#[test]
fn loading_and_unloading_each_take_a_right() {
    let rules = "socket_mode = '666'\n[users.4001]\nload = true\nmodels = ['double', 'own*']";
    let Some(daemon) = start(rules) else { return };
    daemon.load("double", LoadOptions::new());
    let [alice, bob] = [ALICE, BOB].map(|uid| connect(&daemon, uid).unwrap());
    let load =
        |client: &Client, name: &str| client.load(fixture("echo"), &LoadOptions::new().name(name));
    assert_fails(load(&bob, "own"), PermissionDenied, &["load = true"]);
    assert_fails(load(&alice, "elsewhere"), PermissionDenied, &["models"]);
    assert_fails(alice.load(fixture("echo"), &LoadOptions::new()), PermissionDenied, &["\"echo\""]);
    assert_fails(load(&alice, "double"), PermissionDenied, &["unload = true"]);
    assert_fails(alice.unload("double"), PermissionDenied, &["unload = true"]);
    load(&alice, "own").unwrap();
    assert_fails(bob.unload("own"), PermissionDenied, &["unload = true"]);

    daemon.crash(rustix::process::Signal::KILL);
    let alice = connect(&daemon, ALICE).unwrap();
    assert_fails(alice.unload("double"), PermissionDenied, &[]);
    alice.unload("own").unwrap();
    assert!(daemon.reconfigure(&format!("{rules}\nunload = true")));
    alice.unload("double").unwrap();
}

#[test]
fn other_users_clients_are_shown_only_to_those_who_may_see_them() {
    let Some(daemon) = start("socket_mode = '666'\nusers.4001.see_others = true") else { return };
    daemon.load("double", LoadOptions::new());
    let [alice, bob] = [ALICE, BOB].map(|uid| connect(&daemon, uid).unwrap());
    assert!(
        status(&alice).to_string().contains("client of 4002")
            && status(&alice)["models"][0]["path"].is_string()
    );
    let bobs = status(&bob).to_string();
    assert!(
        bobs.contains("client of 4002")
            && !bobs.contains("client of 4001")
            && !bobs.contains("fixtures"),
        "{bobs}"
    );
}

#[test]
fn only_the_daemons_user_calls_as_a_model_py_does() {
    let Some(daemon) = start("socket_mode = '666'") else { return };
    let (operator, _) = daemon.load("double", LoadOptions::new());
    let call = |client: &Client, parameters| {
        let model = client.model("double").unwrap();
        let request = model.request().input("x", Input::slice(&[1, 1], &[3_f32]));
        pillion::raw::as_in_triton(request, parameters).infer()
    };
    let marks = r#"{"sequence_id": 7}"#;
    assert!(call(&operator, marks).is_ok());
    assert_fails(call(&operator, "[7]"), pillion::ErrorKind::InvalidRequest, &["a JSON object"]);
    assert_fails(call(&connect(&daemon, BOB).unwrap(), marks), PermissionDenied, &["own user"]);
}

#[test]
fn one_users_quota_is_not_anothers() {
    let Some(daemon) = start("socket_mode = '666'\nusers.4002.quotas.user.connections = 1") else {
        return;
    };
    let _connected = [ALICE, ALICE, BOB].map(|uid| connect(&daemon, uid).unwrap());
    assert_fails(
        connect(&daemon, BOB),
        pillion::ErrorKind::Overloaded,
        &["quotas.user.connections"],
    );
}

#[test]
fn the_daemon_opens_a_name_or_a_path_only_for_those_who_could() {
    let Some(daemon) = start("socket_mode = '666'\nusers.'*'.load = true") else { return };
    let [mut alice, mut bob] = [ALICE, BOB].map(|uid| as_user(uid, || Raw::greeted(&daemon)));
    let memory = NamedMemory::new(64);
    chown(format!("/dev/shm{}", memory.name()), Some(ALICE), None).unwrap();
    let register = register_by_name(&memory);
    assert_fails(bob.call(&register, &[]), PermissionDenied, &["user 4002"]);
    assert_eq!(alice.call(&register, &[]), Ok(wire::Body::Done));

    let (inner, link) = (daemon.folder().join("inner"), daemon.folder().join("link.onnx"));
    fs::create_dir(&inner)
        .and_then(|()| fs::copy(fixture("double"), inner.join("m.onnx")))
        .unwrap();
    chown(&inner, None, Some(VIDEO)).and_then(|()| symlink(inner.join("m.onnx"), &link)).unwrap();
    set_mode(&inner, 0o750);
    let load = |raw: &mut Raw, path: &Path| {
        let path = path.to_str().unwrap();
        let mut reply = raw.call(
            &frame(5, |builder| {
                body!(
                    builder,
                    Load,
                    LoadArgs { path: Some(builder.create_string(path)), ..Default::default() }
                )
            }),
            &[],
        );
        while reply == Ok(wire::Body::Progress) {
            reply = raw.call(&[], &[]);
        }
        reply
    };
    for path in [&link, &inner.join("m.onnx"), &inner.join("absent.onnx")] {
        assert_fails(load(&mut bob, path), PermissionDenied, &["user 4002"]);
    }
    assert_eq!(load(&mut alice, &link), Ok(wire::Body::ModelInfo));
}

#[test]
fn nor_for_its_own_user_in_another_mount_namespace() {
    if !is_root() {
        return;
    }
    let daemon = Daemon::start_with(|command| {
        // SAFETY: it is one system call, in a child that has one thread.
        unsafe { command.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWNS)?)) };
    });
    let memory = NamedMemory::new(64);
    assert_fails(
        Raw::greeted(&daemon).call(&register_by_name(&memory), &[]),
        PermissionDenied,
        &["descriptor"],
    );
    daemon.client().register_named(&memory.name(), 0, 64).unwrap();
}

#[test]
fn external_weights_must_be_readable_by_the_loader_and_cannot_be_swapped_later() {
    let Some(daemon) = start("socket_mode = '666'\nusers.'*'.load = true") else { return };
    let [model, weights, secret] =
        ["external.onnx", "external.weights", "secret"].map(|name| daemon.folder().join(name));
    fs::copy(fixture("external"), &model).unwrap();
    fs::copy(fixture("external").with_extension("weights"), &secret)
        .and_then(|_| symlink(&secret, &weights))
        .unwrap();
    chown(&secret, Some(ALICE), None).unwrap();
    set_mode(&secret, 0o600);
    let [alice, bob] = [ALICE, BOB].map(|uid| connect(&daemon, uid).unwrap());
    assert_fails(bob.load(&model, &LoadOptions::new()), PermissionDenied, &["external.weights"]);
    let loaded = alice.load(&model, &LoadOptions::new()).unwrap();
    let row = || Input::slice(&[1, 3], &[1_f32, 2., 3.]);
    assert_eq!(
        floats(&loaded.request().input("a", row()).input("b", row()).infer().unwrap(), "mixed"),
        [19., -5.]
    );
    // Sharing by content must not give Bob what he could not have loaded.
    assert_fails(bob.load(&model, &LoadOptions::new()), PermissionDenied, &[]);

    // The check is made again whenever the files are read again.
    chown(&secret, Some(0), None).unwrap();
    daemon.crash(rustix::process::Signal::KILL);
    assert_fails(daemon.client().model("external"), ModelError, &["user 4001"]);
}

#[test]
fn nothing_of_one_client_shows_in_anothers_padding_outputs_or_errors() {
    const SECRET: i64 = 987_654_321;
    let daemon = Daemon::start(&[]);
    let (_first, sum) = daemon.load("sum", full_batches(2).pad(1, &[4096]));
    let (_second, others_sum) = daemon.open("sum");
    for other_len in [4096, 1, 4096, 7] {
        let secret = submit_row(&sum, &[SECRET as f32; 4096]);
        assert_eq!(
            floats(&submit_row(&others_sum, &vec![1.; other_len]).wait().unwrap(), "y"),
            [other_len as f32]
        );
        secret.wait().unwrap();
        // The secret's rows are now padding.
        let short = [&sum, &others_sum].map(|model| {
            submit_row(model, &vec![1.; if std::ptr::eq(model, &sum) { 2 } else { 4096 }])
        });
        assert_eq!(short.map(|pending| floats(&pending.wait().unwrap(), "y")[0]), [2., 4096.]);
    }

    let (_third, lookup) = daemon.load("shifted_lookup", full_batches(2));
    let (_fourth, others_lookup) = daemon.open("shifted_lookup");
    let submit = |model: &pillion::Model, id: i64| {
        model.request().input("ids", Input::slice(&[1, 1], &[id])).submit().unwrap()
    };
    let secret = submit(&lookup, SECRET - 1);
    daemon.await_queued("shifted_lookup", 1);
    assert!(
        !submit(&others_lookup, 5000).wait().unwrap_err().message().contains(&SECRET.to_string())
    );
    assert!(secret.wait().unwrap_err().message().contains(&SECRET.to_string()));
}

#[test]
fn an_offer_needs_the_right_to_load_and_takes_no_other_users_name() {
    let rules = format!("socket_mode = '666'\nusers.{ALICE}.load = true\n");
    let Some(daemon) = start(&rules) else { return };
    let offer = Offer::new().input("x", DType::Float32, &[-1]);
    let [alice, bob] = [ALICE, BOB].map(|uid| connect(&daemon, uid).unwrap());
    assert_fails(bob.provide("bobs", &offer), PermissionDenied, &["load"]);
    let _offered = alice.provide("f", &offer).unwrap();

    assert!(daemon.reconfigure(&format!("{rules}users.{BOB}.load = true")));
    assert_fails(bob.provide("f", &offer), PermissionDenied, &["another model's"]);
    assert_fails(bob.load("builtin:noop", &LoadOptions::new().name("f")), PermissionDenied, &[]);
    assert_fails(bob.unload("f"), PermissionDenied, &[]);
    let _second = connect(&daemon, ALICE).unwrap().provide("f", &offer).unwrap();
}

#[test]
fn a_pipeline_opens_its_steps_to_its_callers_but_not_to_its_loader() {
    let rules = format!("socket_mode = '666'\nusers.{BOB} = {{ load = true, models = ['open*'] }}");
    let Some(daemon) = start(&rules) else { return };
    let (operator, _) = daemon.load("double", LoadOptions::new());
    let text = "inputs = ['x']\noutputs.y = 'double.y'\nsteps.double.inputs.x = 'x'";
    operator.load_pipeline("open", text).unwrap();
    let bob = connect(&daemon, BOB).unwrap();
    assert_fails(bob.load_pipeline("open-too", text), PermissionDenied, &["\"double\""]);
    let model = bob.model("open").unwrap();
    let response = model.request().input("x", Input::slice(&[1, 1], &[3_f32])).infer().unwrap();
    assert_eq!(response.get::<f32>("y").unwrap().to_vec(), [6.]);
}

#[test]
fn only_an_operator_can_have_sessions_follow_a_model() {
    let config = "socket_mode = '666'\nusers.4001.load = true";
    let Some(daemon) = start(config) else { return };
    let follows = LoadOptions::new().name("m").set("sessions_follow", "true");
    let refused = connect(&daemon, ALICE).unwrap().load(fixture("double"), &follows);
    assert_fails(refused, PermissionDenied, &["sessions_follow", "`unload = true`"]);
    daemon.client().load(fixture("double"), &follows).unwrap();
}
