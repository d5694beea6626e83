//! Memory on a GPU, from before a restart.

use std::ptr;

use pillion::{DType, ErrorKind};
use pillion_memory::device::Share;
use pillion_suite::{OnDevice, assert_fails, on_each_gpu, on_stand_ins};
use stand_in_machine::Spec;

use crate::service::Service;
use crate::*;

#[test]
fn regions_on_a_gpu_come_back() {
    on_each_gpu(|rig| {
        let mut service = Service::of(rig.daemon(&[]));
        let (client, device, gpu) = (service.client(), rig.device(0), rig.gpus()[0]);
        let model = load_double(&client);
        let by_handle = OnDevice::floats(&client, gpu, &[1, 1], &[1.]);
        let (_span, Share::Descriptor { file, size }) = gpu.allocate_by_descriptor(4).unwrap()
        else {
            panic!("no descriptor")
        };
        let by_descriptor = client.register_device_fd(&device, file, size, 0, 4).unwrap();
        let by_descriptor = by_descriptor.view(0, DType::Float32, &[1, 1]).unwrap();
        let buffer = client.allocate_on(&device, 8).unwrap();
        let [kept, written] = [0, 4].map(|at| buffer.view(at, DType::Float32, &[1, 1]).unwrap());
        buffer.write(0, &3_f32.to_le_bytes()).unwrap();

        service.replace(rig.daemon(&[]));
        let first = model.request().input("x", &by_handle.view).output_into("y", &by_descriptor);
        // SAFETY: null is the default stream.
        unsafe { first.after_stream(&device, ptr::null_mut()) }.infer().unwrap();
        model.request().input("x", &by_descriptor).output_into("y", &written).infer().unwrap();
        assert_eq!(buffer.read(4, 4).unwrap(), 4_f32.to_le_bytes());
        assert_eq!(floats(model.request().input("x", &kept).infer()), [6.]);
    });
}

#[test]
fn memory_that_the_daemon_shared_by_handle_goes_with_it() {
    on_stand_ins(Spec { has_virtual_memory: false, ..Spec::new("7.1.1", 1) }, |rig| {
        let mut service = Service::of(rig.daemon(&[]));
        let client = service.client();
        let model = load_double(&client);
        let allocate = || client.allocate_on(&rig.device(0), 4).unwrap();
        let call_on = |buffer: &pillion::DeviceBuffer| {
            model.request().input("x", &buffer.view(0, DType::Float32, &[1, 1]).unwrap()).infer()
        };
        let lost = allocate();
        service.replace(rig.daemon(&[]));
        assert_fails(call_on(&lost), ErrorKind::NotFound, &["allocate it again"]);
        assert_fails(lost.read(0, 4), ErrorKind::NotFound, &["allocate it again"]);
        assert_eq!(floats(call_on(&allocate())), [0.]);
    });
}
