//! Tensors, regions and results on the host, from before a restart.

use std::fs::File;
use std::os::unix::fs::FileExt;

use pillion::{DType, ErrorKind, Region};
use pillion_suite::{NamedMemory, assert_fails};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::service::Service;
use crate::*;

fn memfd(value: f32) -> File {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("row", flags).unwrap());
    file.write_all_at(&value.to_le_bytes(), 0).unwrap();
    file
}

fn call_on(model: &Model, region: &Region) -> pillion::Result<Response> {
    model.request().input("x", &region.view(0, DType::Float32, &[1, 1]).unwrap()).infer()
}

#[test]
fn every_kind_of_region_comes_back_and_one_that_cannot_fails_alone() {
    let mut service = Service::start(&[]);
    let client = service.client();
    let model = load_double(&client);
    let (sealed, named, shrunk) = (memfd(1.), NamedMemory::new(4), memfd(4.));
    fcntl_add_seals(&sealed, SealFlags::SHRINK).unwrap();
    named.write(0, [3_f32.to_le_bytes()]);
    let regions = [
        client.register_memfd(sealed, 0, 4).unwrap(),
        client.register_file(memfd(2.), 0, 4).unwrap(),
        client.register_named(&named.name(), 0, 4).unwrap(),
    ];
    let (in_arena, refused) =
        (client.tensor(&[1, 1], &[5_f32]).unwrap(), client.register_file(&shrunk, 0, 4).unwrap());
    drop(named);
    shrunk.set_len(0).unwrap();
    service.kill();
    let mut made_meanwhile = client.empty::<f32>(&[1, 5 << 20]).unwrap();
    made_meanwhile[0] = 6.;

    service.restart(&[]);
    assert_fails(call_on(&model, &refused), ErrorKind::InvalidRequest, &["again", "do not fit"]);
    assert_eq!(regions.map(|region| floats(call_on(&model, &region))), [[2.], [4.], [6.]]);
    for (tensor, doubled) in [(in_arena, 10.), (made_meanwhile, 12.)] {
        let response = model.request().input("x", tensor).infer();
        assert_eq!(response.as_ref().unwrap().stats().bytes_copied, 0);
        assert_eq!(floats(response)[0], doubled);
    }
    shrunk.write_all_at(&7_f32.to_le_bytes(), 0).unwrap();
    assert_eq!(floats(call_on(&model, &refused)), [14.]);
}

#[test]
fn as_many_regions_as_a_connection_may_have_come_back() {
    let mut service = Service::start(&[]);
    let (client, file) = (service.client(), memfd(0.));
    let model = load_double(&client);
    let register = |at: usize| {
        file.write_all_at(&(at as f32).to_le_bytes(), 4 * at as u64).unwrap();
        client.register_file(&file, 4 * at, 4).unwrap()
    };
    let regions: Vec<_> = (0..1024).map(register).collect();
    service.restart(&[]);
    for (at, region) in regions.iter().enumerate().rev() {
        assert_eq!(floats(call_on(&model, region)), [2. * at as f32]);
    }
}

#[test]
fn results_of_an_earlier_daemon_are_never_taken_for_those_of_the_next() {
    let mut service = Service::start(&[]);
    let client = service.client();
    let model = load_double(&client);
    let double = |x: Input<'_>| model.request().input("x", x).infer().unwrap();
    let result = |value: f32| {
        double(client.tensor(&[1, 500], &[value; 500]).unwrap().into()).get::<f32>("y").unwrap()
    };
    // Each daemon puts its first result at the same place of its first region.
    let mut results = Vec::new();
    for value in [1., 2., 3.] {
        results.push((2. * value, result(value)));
        for (value, tensor) in &results {
            let response = double(tensor.into());
            assert_eq!(response.stats().bytes_copied, 0);
            assert_eq!(floats(Ok(response)), [2. * value; 500]);
        }
        service.restart(&[]);
    }
    let kept = result(4.);
    drop(results);
    let later = [5., 6.].map(result);
    assert_eq!((kept[0], later[0][0], later[1][0]), (8., 10., 12.));
}
