//! What the engine really reads and writes, seen by address.

use pillion::{DType, LoadOptions};
use pillion_suite::process::shared_byte_at;
use pillion_suite::{NamedMemory, Spy};

use crate::{floats, full_batches, table_rows};

#[test]
fn a_convolutional_model_works_in_the_clients_own_memory() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (client, model) = daemon.load("ocr_cls", LoadOptions::new());
    let name = &model.info().outputs[0].name;
    let ours = |tensor: &[f32]| shared_byte_at(std::process::id(), tensor.as_ptr().addr()).unwrap();
    let engines = |address: usize| shared_byte_at(daemon.pid(), address).unwrap();
    spy.hold_runs();

    for names_a_place in [false, true] {
        let _in_front = client.empty::<u8>(&[1000]).unwrap();
        let mut image = client.empty::<f32>(&[1, 3, 48, 192]).unwrap();
        image.fill(0.5);
        let (image_at, place) = (ours(&image), client.empty::<f32>(&[1, 2]).unwrap());
        let place_at = ours(&place);
        let request = model.request().input("x", image);
        let pending = if names_a_place { request.output_into(name, place) } else { request }
            .submit()
            .unwrap();

        let run = spy.next_run();
        assert_eq!(engines(run.inputs[0]), image_at);
        let written_at = engines(run.finish()[0]);
        let response = pending.wait().unwrap();
        let scores = response.get::<f32>(name).unwrap();
        assert_eq!(ours(&scores), written_at);
        assert_eq!(written_at == place_at, names_a_place);
        assert_eq!(response.stats().bytes_copied, 0);
        assert!((scores[0] + scores[1] - 1.0).abs() < 1e-5);
    }
}

#[test]
fn large_rows_of_a_batch_are_read_in_the_clients_own_pages() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (client, model) = daemon.load("double", full_batches(2));
    let _in_front = client.empty::<u8>(&[1000]).unwrap();
    spy.hold_runs();

    for (length, is_mapped) in [(1 << 20, true), ((1 << 20) + 1, false), (1 << 19, false)] {
        let rows = [1_f32, 2.].map(|value| client.tensor(&[1, length], &vec![value; length]));
        let rows = rows.map(|row| row.unwrap().freeze());
        let pending = rows.each_ref().map(|row| model.request().input("x", row).submit().unwrap());
        let run = spy.next_run();
        for (at, row) in rows.iter().enumerate() {
            let ours = shared_byte_at(std::process::id(), row.as_ptr().addr()).unwrap();
            let engines = shared_byte_at(daemon.pid(), run.inputs[0] + at * 4 * length);
            assert_eq!(engines, is_mapped.then_some(ours));
        }
        run.finish();
        for (pending, expected) in pending.into_iter().zip([2., 4.]) {
            let response = pending.wait().unwrap();
            assert!(floats(&response, "y") == vec![expected; length]);
            let copies = if is_mapped { 1 } else { 2 };
            assert_eq!(response.stats().bytes_copied, copies * 4 * length as u64);
        }
    }
}

#[test]
fn an_undeclared_output_shape_is_copied_once_and_then_known() {
    let daemon = pillion_suite::Daemon::start(&[]);
    let (client, model) = daemon.load("ocr_det", LoadOptions::new());
    let image = client.empty::<f32>(&[1, 3, 64, 96]).unwrap().freeze();
    let copied = || model.request().input("x", &image).infer().unwrap().stats().bytes_copied;
    assert_eq!([copied(), copied()], [64 * 96 * 4, 0]);
}

#[test]
fn rewriting_token_ids_during_a_run_changes_nothing() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (client, lookup) = daemon.load("lookup", LoadOptions::new());
    let (_other, minilm) = daemon.load("minilm", LoadOptions::new());
    let minilm = client.model(&minilm.info().name).unwrap();
    let memory = NamedMemory::new(32);
    let region = client.register_named(&memory.name(), 0, 32).unwrap();
    let ids = region.view(0, DType::Int64, &[1, 2]).unwrap();
    let zeros = client.tensor(&[1, 2], &[0_i64; 2]).unwrap().freeze();
    let ones = client.tensor(&[1, 2], &[1_i64; 2]).unwrap().freeze();
    let embed = || {
        minilm
            .request()
            .input("input_ids", &ids)
            .input("attention_mask", &ones)
            .input("token_type_ids", &zeros)
    };

    let write = |values: [i64; 2]| memory.write(0, values.map(i64::to_le_bytes));
    write([5, 99]);
    let undisturbed = floats(&embed().infer().unwrap(), "last_hidden_state");
    spy.hold_runs();
    let cases = [
        (lookup.request().input("ids", &ids), "rows", table_rows(&[5, 99])),
        (embed(), "last_hidden_state", undisturbed),
    ];
    for (request, output, expected) in cases {
        write([5, 99]);
        let pending = request.submit().unwrap();
        let run = spy.next_run();
        assert_eq!(shared_byte_at(daemon.pid(), run.inputs[0]), None);
        write([1 << 40, i64::MIN]);
        run.finish();
        assert_eq!(floats(&pending.wait().unwrap(), output), expected);
    }
}

#[test]
fn indices_that_are_computed_with_first_are_private_too() {
    let (daemon, mut spy) = Spy::start_daemon();
    let (client, model) = daemon.load("shifted_lookup", LoadOptions::new());
    spy.hold_runs();
    let pending =
        model.request().input("ids", client.tensor(&[1, 1], &[3_i64]).unwrap()).submit().unwrap();
    assert_eq!(shared_byte_at(daemon.pid(), spy.next_run().inputs[0]), None);
    let response = pending.wait().unwrap();
    assert_eq!((floats(&response, "rows"), response.stats().bytes_copied), (table_rows(&[4]), 8));
}
