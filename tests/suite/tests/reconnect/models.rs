//! Which models a new daemon is given, and under which names.

use std::fs;

use pillion::ErrorKind::{ModelError, NotFound};
use pillion_suite::assert_fails;
use rustix::process::Signal;
use tempfile::TempDir;

use crate::service::Service;
use crate::*;

#[test]
fn what_was_loaded_and_is_still_wanted_is_loaded_again() {
    let mut service = Service::start(&["builtin:identity"]);
    let (client, folder) = (service.client(), TempDir::new().unwrap());
    let (path, bytes) = (folder.path().join("deleted.onnx"), fs::read(fixture("double")).unwrap());
    fs::write(&path, &bytes).unwrap();
    let named = |name: &str| LoadOptions::new().name(name).max_batch(3);
    let deleted = client.load(&path, &LoadOptions::new()).unwrap();
    fs::remove_file(path).unwrap();
    let from_bytes = client.load_bytes("m.onnx", &bytes, &named("from-bytes")).unwrap();
    let unloaded = client.load("builtin:noop", &named("unloaded")).unwrap();
    client.unload("unloaded").unwrap();
    client.load("builtin:noop", &LoadOptions::new()).unwrap();
    client.load("builtin:noop", &named("looked-up-later")).unwrap();
    let (served, alias) = (client.model("identity").unwrap(), client.model("deleted").unwrap());

    service.restart(&["builtin:identity"]);
    for model in [&alias, &deleted, &from_bytes] {
        assert_eq!(floats(request(model, &[1.]).infer()), [2.]);
    }
    let x = Input::slice(&[1, 1], &[1_f32]);
    assert_eq!(floats(served.request().input("input", x).infer()), [1.]);
    assert_fails(request(&unloaded, &[1.]).infer(), NotFound, &["unloaded"]);
    assert_eq!(service.model_names(), ["deleted", "from-bytes", "identity"]);
    assert_eq!(service.daemon().model_status("from-bytes")["max_batch"], 3);
    client.model("looked-up-later").unwrap();
}

#[test]
fn a_model_that_another_client_loads_is_found_once_it_is_back() {
    let mut service = Service::start(&[]);
    let (_, by_owner) = service.daemon().load("double", LoadOptions::new());
    let model = service.client().model("double").unwrap();
    service.restart(&[]);
    drop(by_owner);
    assert_fails(request(&model, &[1.]).infer(), NotFound, &["double"]);
    service.daemon().load("double", LoadOptions::new());
    assert_eq!(floats(request(&model, &[1.]).infer()), [2.]);
}

#[test]
fn a_model_with_no_name_is_followed_to_its_new_one_unless_its_content_has_changed() {
    let mut service = Service::start(&[]);
    let (client, folder) = (service.client(), TempDir::new().unwrap());
    let model = load_double(&client);
    let [changed, damaged] = [2, 3].map(|rows| {
        let path = folder.path().join(format!("{rows}.onnx"));
        fs::copy(fixture("double"), &path).unwrap();
        client.load(path, &LoadOptions::new().max_batch(rows)).unwrap()
    });
    fs::copy(fixture("echo"), folder.path().join("2.onnx")).unwrap();
    fs::write(folder.path().join("3.onnx"), [0xff; 9]).unwrap();

    service.restart(&[]);
    service.client().load(fixture("echo"), &LoadOptions::new().name("double")).unwrap();
    assert_eq!(floats(request(&model, &[1.]).infer()), [2.]);
    assert_fails(request(&changed, &[1.]).infer(), NotFound, &["changed on disk"]);
    assert_fails(request(&damaged, &[1.]).infer(), ModelError, &["cannot load", "again"]);
}

#[test]
fn a_newer_model_is_not_replaced_by_a_stale_one() {
    let mut service = Service::start(&[]);
    let named = LoadOptions::new().name("model");
    let model = service.client().load(fixture("double"), &named).unwrap();
    service.restart(&[]);
    service.client().load(fixture("echo"), &named).unwrap();
    assert_eq!(floats(request(&model, &[1.]).infer()), [1.]);
}

#[test]
fn after_a_crash_calls_wait_for_the_models_that_the_supervisor_loads() {
    let service = Service::start(&[]);
    let client = service.client_with(Duration::ZERO);
    service.daemon().load("echo", LoadOptions::new());
    let (loaded, found) = (load_double(&client), client.model("echo").unwrap());
    service.daemon().crash(Signal::KILL);
    assert_eq!(floats(request(&found, &[1.]).infer()), [1.]);
    assert_eq!(floats(request(&loaded, &[1.]).infer()), [2.]);
    assert_eq!(service.model_names(), ["double", "echo"]);
}
