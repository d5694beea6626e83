//! The rings beside a socket. Whether a frame goes through one depends on timing, so the tests of
//! the rules write to them by hand.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use pillion::{Input, LoadOptions, Model};
use pillion_memory::Region;
use pillion_memory::ring::RINGS_BYTES;
use pillion_protocol::{body, wire};
use pillion_suite::raw::{self, Infer, Raw, SENT_WITH_RINGS as SENT};
use pillion_suite::{Daemon, eventually, process};

use crate::{become_a_regular, floats, full_batches};

fn row(id: u64) -> Vec<u8> {
    Infer { shape: &[1, 1], data: Some(&[0; 4]), ..Infer::default() }.numbered(id)
}

fn failure(raw: &mut Raw) -> String {
    let failure = raw.receive(|message| message.body_as_failure().unwrap().decode());
    failure.unwrap().message().to_owned()
}

fn echo(model: &Model, values: &[u32]) -> pillion::Pending {
    model.request().input("input", Input::slice(&[1, values.len()], values)).submit().unwrap()
}

/// One ring of the daemon's only client, read by the layout in memory/src/ring/mod.rs.
struct Ring(Vec<u64>);

impl Ring {
    /// The ring to the daemon and the ring from it, as they are now in this process's memory.
    fn both(daemon: &Daemon) -> Option<[Self; 2]> {
        let size = RINGS_BYTES.next_multiple_of(rustix::param::page_size());
        let (_, first) =
            process::shared_mappings(daemon.pid()).into_iter().find(|it| it.0.len() == size)?;
        let (own, _) =
            process::shared_mappings(std::process::id()).into_iter().find(|it| it.1 == first)?;
        let mut bytes = vec![0; RINGS_BYTES];
        File::open("/proc/self/mem").unwrap().read_exact_at(&mut bytes, own.start as u64).unwrap();
        let halves = <[_; 2]>::from(bytes.split_at(RINGS_BYTES / 2));
        Some(
            halves.map(|it| {
                Self(it.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it)).collect())
            }),
        )
    }

    fn has_reader(&self) -> bool {
        self.0[0] != 0
    }

    /// An empty frame only points to the socket, and does not count.
    fn frames_since(&self, earlier: &Self) -> usize {
        let headers = self.0.iter().zip(&earlier.0).skip(32).step_by(8);
        headers.filter(|&(&now, &then)| now != then && now as u16 != 0).count()
    }
}

/// A reader that sleeps is woken through the socket, and what follows goes by ring. Each side
/// reads nothing here while the other writes, so only the first frame each way depends on timing.
#[test]
fn a_real_clients_calls_and_their_answers_go_by_ring() {
    const CALLS: u32 = 8;
    let daemon = Daemon::start(&["builtin:identity"]);
    let (_client, model) = daemon.open("identity");
    let prepare = |value: u32| {
        let mut call =
            model.request().input("input", Input::slice(&[1, 1], &[value])).prepare().unwrap();
        call.run().unwrap();
        call
    };
    let mut prepared: Vec<_> = (0..CALLS).map(prepare).collect();
    eventually("both sides read a ring", || {
        echo(&model, &[0]).wait().unwrap();
        Ring::both(&daemon).is_some_and(|rings| rings.iter().all(Ring::has_reader))
    });

    for is_prepared in [false, true] {
        daemon.freeze();
        let before = Ring::both(&daemon).unwrap();
        let by_ring = |way: usize| Ring::both(&daemon).unwrap()[way].frames_since(&before[way]);
        let submit = |value: u32| match is_prepared {
            true => prepared[value as usize].submit().unwrap(),
            false => echo(&model, &[value]),
        };
        let calls: Vec<_> = (0..CALLS).map(submit).collect();
        let requests = by_ring(0);
        daemon.thaw();
        assert!(requests >= calls.len() - 1, "{requests} requests went by ring");
        eventually("the answers come by ring", || by_ring(1) >= calls.len() - 1);
        for (value, pending) in (0..).zip(calls) {
            assert_eq!(pending.wait().unwrap().get::<u32>("output").unwrap()[..], [value]);
        }
    }
}

#[test]
fn frames_keep_their_order_between_the_ring_and_the_socket() {
    let daemon = Daemon::start(&[]);
    let _loaded = daemon.load("double", LoadOptions::new().max_batch(1));
    let (mut raw, mut writer, _region) = Raw::with_rings(&daemon);
    assert!(writer.push(&row(10), SENT) && writer.push(&row(12), SENT + 1));
    assert!(writer.push(&row(14), SENT + 2));
    raw.send(&[row(11), row(13)].concat(), &[]);
    let ids = [(); 5].map(|()| raw.receive(|message| message.id()).unwrap());
    assert_eq!(ids, [10, 11, 12, 13, 14]);
}

#[test]
fn quotas_and_deadlines_hold_on_the_ring() {
    let daemon = Daemon::configured("quotas.process.requests = 2");
    let _loaded = daemon.load("double", full_batches(8));
    let (mut raw, mut writer, _region) = Raw::with_rings(&daemon);
    let hurried = Infer { shape: &[1, 1], data: Some(&[0; 4]), timeout_us: 1, ..Infer::default() };
    assert!(writer.push(&hurried.frame(), SENT));
    raw.wake();
    assert!(failure(&mut raw).contains("timeout passed"));
    assert!((5..8).all(|id| writer.push(&row(id), SENT + 1)));
    raw.wake();
    assert!(failure(&mut raw).contains("quotas.process.requests"));
}

#[test]
fn a_damaged_ring_ends_its_own_connection_and_no_other() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("double", LoadOptions::new());
    let damages = [
        (vec![7; 40], "not a pillion message"),
        (vec![7], "a frame has"),
        (raw::register(1, 64), "descriptor"),
    ];
    for (frame, cause) in damages {
        let (mut raw, mut writer, _region) = Raw::with_rings(&daemon);
        assert!(writer.push(&frame, SENT));
        raw.wake();
        assert!(failure(&mut raw).contains(cause), "{cause}");
        assert_eq!(raw.receive(|_| ()), None);
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let (mut raw, _, region) = Raw::with_rings(&daemon);
        let noise: Vec<_> =
            (0..region.len()).map(|_| [0, 0, 1, 2, 3, 200][random.usize(..6)]).collect();
        region.write(0, &noise).unwrap();
        raw.send(&row(4), &[]);
        raw.socket.shutdown(std::net::Shutdown::Write).unwrap();
        while raw.receive(|_| ()).is_some() {}
    }
    become_a_regular(&model, 1);
}

#[test]
fn a_kept_call_loses_a_region_that_is_released() {
    let daemon = Daemon::start(&["builtin:noop"]);
    let (mut raw, (file, _)) = (Raw::greeted(&daemon), Region::create(64).unwrap());
    raw.call(&raw::register(1, 64), &[file.as_fd()]).unwrap();
    let repeat =
        raw::frame(5, |builder| body!(builder, Repeat, RepeatArgs { call: 9, timeout_us: 0 }));
    assert!(raw.call(&repeat, &[]).unwrap_err().message().contains("no call is kept as 9"));

    let _loaded = daemon.load("double", LoadOptions::new());
    let extent = Some(wire::Extent::new(1, 0, 4));
    let kept = Infer { shape: &[1, 1], extent, keep_as: 9, ..Infer::default() }.frame();
    assert_eq!(
        [&kept, &repeat].map(|frame| raw.call(frame, &[])),
        [const { Ok(wire::Body::InferReply) }; 2]
    );
    raw.call(
        &raw::frame(6, |builder| body!(builder, ReleaseRegion, ReleaseRegionArgs { region: 1 })),
        &[],
    )
    .unwrap();
    assert!(raw.call(&repeat, &[]).unwrap_err().message().contains("not registered"));
}

/// Its pauses fall on both sides of the time for which either side spins.
#[test]
fn no_answer_is_lost_or_wrong_whatever_the_rhythm() {
    let daemon = Daemon::start(&["builtin:identity"]);
    let (_client, shared) = daemon.open("identity");
    let (polled, watched) = daemon.open("identity");
    polled.poll_fd().unwrap();
    std::thread::scope(|scope| {
        for (seed, model) in [&shared, &shared, &watched].into_iter().enumerate() {
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed as u64);
                for _ in 0..300 {
                    let burst = if random.u8(..50) == 0 { 300 } else { random.usize(1..4) };
                    let values = |_| vec![random.u32(..); [1, 200, 3000][random.usize(..3)]];
                    let sent: Vec<_> = (0..burst)
                        .map(values)
                        .map(|values| (echo(model, &values), values))
                        .collect();
                    for (pending, values) in sent {
                        assert!(pending.wait_for(pillion_suite::PATIENCE).unwrap());
                        assert_eq!(
                            pending.wait().unwrap().get::<u32>("output").unwrap()[..],
                            values
                        );
                    }
                    std::thread::sleep(Duration::from_micros(random.u64(..3) * random.u64(..100)));
                }
            });
        }
    });
}

#[test]
fn an_event_loop_hears_of_an_answer_after_blocking_calls_on_the_rings() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    for _ in 0..20 {
        become_a_regular(&model, 1);
        let pending = crate::submit_row(&model, &[1.]);
        while !pending.is_done() {
            let source = client.poll_fd().unwrap();
            let sources = &mut [rustix::event::PollFd::new(&source, rustix::event::PollFlags::IN)];
            let patience = pillion_suite::PATIENCE.try_into().unwrap();
            assert_eq!(rustix::event::poll(sources, Some(&patience)), Ok(1));
            client.progress().unwrap();
        }
        assert_eq!(floats(&pending.wait().unwrap(), "y"), [2.]);
    }
}

#[test]
fn regulars_get_rings_unless_that_is_turned_off_and_then_the_daemon_sleeps_again() {
    for (config, expected) in [("", true), ("fast_lane = false", false)] {
        let daemon = Daemon::configured(config);
        daemon.client().load("builtin:identity", &LoadOptions::new()).unwrap();
        let client = daemon.named_client("regular");
        let model = client.model("identity").unwrap();
        (0..2000).for_each(|value| drop(echo(&model, &[value]).wait().unwrap()));
        let status = daemon.status();
        let regular =
            status["clients"].as_array().unwrap().iter().find(|it| it["name"] == "regular");
        assert_eq!(regular.unwrap()["fast_lane"], expected);
        eventually("the daemon uses no CPU", || {
            let before = process::cpu_use(daemon.pid());
            std::thread::sleep(Duration::from_millis(100));
            process::cpu_use(daemon.pid()) == before
        });
    }
}
