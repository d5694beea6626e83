//! Every way of calling at once, on one client, while daemons die at random moments.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use pillion::ErrorKind::{DeadlineExceeded, Unavailable};
use pillion::{DType, Tensor};
use pillion_suite::{NamedMemory, eventually};
use rustix::process::Signal;

use crate::service::Service;
use crate::*;

const THREADS: usize = 4;
const LENGTH: usize = 300;
const DEATHS: usize = 12;

/// Calls until `is_over`, and counts the answers, each of which must be right.
fn work(client: &Client, model: &Model, seed: u64, answers: &AtomicUsize, is_over: &AtomicBool) {
    let mut random = fastrand::Rng::with_seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (memory, shape) = (NamedMemory::new(4 * LENGTH), [1, LENGTH]);
    let mut results = VecDeque::<(f32, Tensor<f32>)>::new();
    let mut view = None::<pillion::View>;
    while !is_over.load(Ordering::Relaxed) {
        let mut value = f32::from(random.u16(..));
        let row = [value; LENGTH];
        let input = match (random.u8(..4), &view) {
            (0, _) => client.tensor(&shape, &row).unwrap().into(),
            (1, _) if !results.is_empty() => {
                let (known, result) = &results[random.usize(..results.len())];
                value = *known;
                result.into()
            }
            (2, Some(view)) if !view.is_busy() => {
                memory.write(0, row.map(f32::to_le_bytes));
                view.into()
            }
            (2, None) => {
                match client.register_named(&memory.name(), 0, 4 * LENGTH) {
                    Ok(region) => view = region.view(0, DType::Float32, &shape).ok(),
                    Err(error) => assert_eq!(error.kind(), Unavailable, "{error}"),
                }
                continue;
            }
            _ => Input::slice(&shape, &row),
        };
        let mut request = model.request().input("input", input);
        if random.bool() {
            request = request.output_into("output", client.empty::<f32>(&shape).unwrap());
        }
        let outcome = match random.u8(..8) {
            0 => request.timeout(Duration::from_micros(random.u64(..500))).infer(),
            1 => {
                drop(request.submit());
                continue;
            }
            2 | 3 => runtime.block_on(request.infer_async()),
            _ => request.infer(),
        };
        match outcome {
            Ok(response) => {
                results.push_front((value, response.get("output").unwrap()));
                answers.fetch_add(1, Ordering::Relaxed);
            }
            Err(error) => {
                assert!([Unavailable, DeadlineExceeded].contains(&error.kind()), "{error}")
            }
        }
        if results.len() > 16 {
            results.swap_remove_back(random.usize(..results.len()));
        }
        assert!(results.iter().all(|(value, result)| result[..] == [*value; LENGTH]));
        if random.u8(..50) == 0 {
            view.take_if(|view| !view.is_busy());
        }
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn every_answer_is_right_whenever_the_daemon_dies() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let mut service = Service::start(&[]);
    let client = service.client();
    let model = client.load("builtin:identity", &LoadOptions::new()).unwrap();
    let (answers, is_over) = ([const { AtomicUsize::new(0) }; THREADS], AtomicBool::new(false));
    let await_answers = || {
        answers.iter().for_each(|count| count.store(0, Ordering::Relaxed));
        eventually("every thread has an answer", || {
            answers.iter().all(|count| count.load(Ordering::Relaxed) > 0)
        });
    };
    thread::scope(|scope| {
        let _over = SetOnDrop(&is_over);
        for count in &answers {
            let (seed, client, model, is_over) = (random.u64(..), &client, &model, &is_over);
            scope.spawn(move || work(client, model, seed, count, is_over));
        }
        for _ in 0..DEATHS {
            // Otherwise it may die while the client is still telling it things.
            if random.bool() {
                await_answers();
            }
            thread::sleep(Duration::from_micros(random.u64(..30_000)));
            match random.u8(..3) {
                0 => service.daemon().crash(Signal::KILL),
                1 => service.restart(&[]),
                _ => {
                    service.kill();
                    service.restart(&[]);
                }
            }
        }
        await_answers();
    });
}
