//! Counts the heap allocations of steady requests, in the daemon and in the client.
//!
//! There are none for up to four inputs and four outputs, apart from the engine's own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use pillion::{Client, LoadOptions, Model, Request, Tensor};
use pillion_suite::{Daemon, PATIENCE, configure, repository};
use tempfile::TempDir;

const CALLS: usize = 100;
/// A list can grow once at a coincidence, and even an idle daemon allocates every few seconds.
const RETRIES: usize = 30;

thread_local!(static OWN: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        OWN.set(OWN.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

struct Counted {
    daemon: Daemon,
    count: PathBuf,
    _folder: TempDir,
}

impl Counted {
    fn start(config: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let (library, count) = (folder.path().join("count.so"), folder.path().join("count"));
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o"]).arg(&library);
        assert!(
            cc.arg(repository().join("tests/suite/tests/allocations/count.c"))
                .status()
                .unwrap()
                .success()
        );
        fs::write(&count, [0; 8]).unwrap();
        let daemon = Daemon::start_with(|command| {
            configure(command, config);
            command.env("LD_PRELOAD", library).env("ALLOCATIONS", &count);
        });
        Self { daemon, count, _folder: folder }
    }

    fn identity(&self, options: LoadOptions) -> (Client, Model) {
        let client = self.daemon.client();
        let model = client.load("builtin:identity", &options).unwrap();
        (client, model)
    }

    /// The fewest that the daemon and this thread make in [`CALLS`] calls.
    fn allocations(&self, mut call: impl FnMut()) -> [u64; 2] {
        let daemon = || u64::from_le_bytes(fs::read(&self.count).unwrap().try_into().unwrap());
        let mut fewest = [u64::MAX; 2];
        for _ in 0..RETRIES {
            let before = [daemon(), OWN.get()];
            (0..CALLS).for_each(|_| call());
            let own = OWN.get() - before[1];
            fewest = [fewest[0].min(daemon() - before[0]), fewest[1].min(own)];
        }
        fewest
    }
}

fn row(client: &Client) -> Tensor<f32> {
    client.tensor(&[1, 4], &[1.; 4]).unwrap().freeze()
}

fn in_place<'a>(client: &Client, model: &'a Model) -> Request<'a> {
    let output = client.empty::<f32>(&[1, 4]).unwrap();
    model.request().input("input", row(client)).output_into("output", output)
}

#[test]
fn a_prepared_call_allocates_on_neither_side() {
    for config in ["", "fast_lane = false"] {
        let counted = Counted::start(config);
        let (client, model) = counted.identity(LoadOptions::new());
        let mut call = in_place(&client, &model).timeout(PATIENCE).prepare().unwrap();
        assert_eq!(counted.allocations(|| drop(call.run().unwrap())), [0, 0], "{config}");
    }
}

#[test]
fn nor_does_a_batch_of_them() {
    let counted = Counted::start("");
    let (client, model) =
        counted.identity(LoadOptions::new().max_batch(4).max_wait(Duration::from_secs(60)));
    let mut calls = [(); 4].map(|()| in_place(&client, &model).prepare().unwrap());
    let batch = || {
        for pending in calls.each_mut().map(|call| call.submit().unwrap()) {
            assert_eq!(pending.wait().unwrap().stats().batch_size, 4);
        }
    };
    assert_eq!(counted.allocations(batch), [0, 0]);
}

#[test]
fn an_ordinary_call_in_shared_memory_allocates_nothing_in_the_daemon() {
    let counted = Counted::start("");
    let (client, model) = counted.identity(LoadOptions::new());
    let input = row(&client);
    assert_eq!(counted.allocations(|| drop(in_place(&client, &model).infer().unwrap()))[0], 0);
    assert_eq!(
        counted.allocations(|| drop(model.request().input("input", &input).infer().unwrap()))[0],
        0
    );

    let [daemon, own] = counted.allocations(|| drop(client.model("identity").unwrap()));
    assert!(daemon.min(own) >= CALLS as u64, "allocations go uncounted");
}
