//! Outputs that stay on a GPU, through the Rust client. tests/python/on_gpu has many more cases.

use pillion::{DType, ErrorKind};
use pillion_suite::{assert_fails, on_each_gpu};

use crate::*;

#[test]
fn on_any_gpu_an_output_with_no_place_feeds_the_next_call() {
    on_each_gpu(|rig| {
        let (daemon, gpu) = (rig.daemon(&[]), rig.device(0));
        let (_client, model) = daemon.load("double", compiled(1).pad(1, &[4]));
        let request = |x| model.request().input("x", x).output_into("y", &gpu);
        let x = || Input::slice(&[1, 4], &[1_f32, 2., 3., 4.]);
        let first = request(x()).infer().unwrap();
        let second = request(first.get_on_device("y").unwrap().into()).infer().unwrap();
        let y = second.get_on_device("y").unwrap();
        assert_eq!((y.device(), y.dtype(), y.shape()), (gpu.clone(), DType::Float32, &[1, 4][..]));
        assert_eq!(y.read().unwrap(), [4_f32, 8., 12., 16.].map(f32::to_le_bytes).as_flattened());
        assert_eq!(second.stats().bytes_copied, 0);
        assert_fails(second.get::<f32>("y"), ErrorKind::InvalidRequest, &["on its GPU"]);
        assert_fails(request(x()).prepare(), ErrorKind::InvalidRequest, &["needs a place"]);
    });
}
