//! State that stays on a GPU.

use pillion::{Input, LoadOptions, Request, Sequence};
use pillion_suite::{OnDevice, PATIENCE, eventually, floats, on_each_gpu, one_gpu};
use stand_in_machine::{Action, Rule};

use crate::compiled;

fn step<'a>(sequence: &'a Sequence, x: &'a [f32; 1]) -> Request<'a> {
    sequence.request().input("x", Input::slice(&[1, 1], x))
}

fn summing(rows: u32) -> LoadOptions {
    compiled(rows).instances(1).state("sum", "next")
}

#[test]
fn any_gpu_keeps_the_state_of_lone_and_batched_sequences() {
    on_each_gpu(|rig| {
        let daemon = rig.daemon(&["--devices", "0"]);
        for rows in [1, 2] {
            let (_, model) = daemon.load("running_sum", summing(rows).max_wait(PATIENCE));
            let sequences: Vec<_> = (0..rows).map(|_| model.sequence().unwrap()).collect();
            let copies = || rig.stand_ins().map(|it| it.events_at("copy")).unwrap_or_default();
            let mut round = 0.;
            eventually("only `x` and `y` cross the bus", || {
                let before = copies().len();
                round += 1.;
                let all = sequences.iter().zip([1., 10.]);
                let pending = all.map(|(it, x)| (x, step(it, &[x]).submit().unwrap()));
                for (x, pending) in pending.collect::<Vec<_>>() {
                    let response = pending.wait().unwrap();
                    assert_eq!(floats(&response, "y"), [round * x]);
                    assert_eq!(
                        (response.stats().device, response.stats().batch_size),
                        (Some(0), rows)
                    );
                }
                let copies = copies().split_off(before).into_iter();
                let crossed = copies.filter(|it| !it.detail.starts_with("d2d")).map(|it| it.bytes);
                let expected = if rig.stand_ins().is_some() { 8 * rows as usize } else { 0 };
                round > 20. && crossed.sum::<usize>() == expected
            });
        }
    });
}

#[test]
fn a_request_that_waits_for_its_stream_keeps_its_place_in_the_sequence() {
    pillion_suite::on_stand_ins(one_gpu(), |rig| {
        let daemon = rig.daemon(&[]);
        let (client, model) = daemon.load("running_sum", summing(1));
        let sequence = model.sequence().unwrap();
        let x = OnDevice::floats(&client, rig.gpus()[0], &[1, 1], &[0.]);
        let hold = rig.machine().inject(Rule::new("copy_runs", Action::Hold).times(1));
        let stream = x.start_writing([1_f32.to_le_bytes()]);
        let first = sequence.request().input("x", &x.view);
        // SAFETY: the stream is live, and this device's.
        let first = unsafe { first.after_stream(&rig.device(0), stream.as_ptr()) }.submit();
        let second = step(&sequence, &[10.]).submit();
        sequence.close();
        assert!(client.status_json().unwrap().contains("\"requests\":0"));
        drop(hold);
        let sums = [first, second].map(|it| floats(&it.unwrap().wait().unwrap(), "y")[0]);
        assert_eq!(sums, [1., 11.]);
        eventually("it has ended", || daemon.model_status("running_sum")["sequences"]["open"] == 0);
    });
}
