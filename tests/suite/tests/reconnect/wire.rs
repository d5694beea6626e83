//! A daemon that says why it is leaving, leaves slowly, or refuses.

use std::net::Shutdown;

use pillion::ErrorKind::{DeadlineExceeded, Overloaded, PermissionDenied, Unavailable};
use pillion::Tensor;
use pillion_protocol::wire::Body;
use pillion_protocol::{Envelope, error};
use pillion_suite::assert_fails;

use crate::puppet::{Peer, Puppet};
use crate::*;

/// Gives the request's input and its id too.
fn lend(client: &Client, model: &Model, peer: &mut Peer) -> (pillion::Pending, Tensor<f32>, u64) {
    let x = client.tensor(&[1], &[1_f32]).unwrap().freeze();
    let pending = model.request().input("x", &x).submit().unwrap();
    peer.expect(Body::RegisterRegion);
    (pending, x, peer.expect(Body::Infer))
}

fn await_writable(client: &Client, x: Tensor<f32>) {
    let mut x = Some(x);
    run_event_loop(client, || {
        x = x.take().unwrap().try_into_mut().err();
        x.is_none()
    });
}

#[test]
fn memory_stays_lent_until_the_stream_ends_and_a_new_connection_does_not_wait_for_that() {
    for gives_reason in [true, false] {
        let puppet = Puppet::new();
        let (client, [model], mut old) = puppet.connect(PATIENCE, ["m"]);
        let (interrupted, x, _) = lend(&client, &model, &mut old);
        if gives_reason {
            old.fail(Envelope::default(), error!(Overloaded, "the engine hung"));
        }
        old.socket.shutdown(Shutdown::Read).unwrap();
        let next = request(&model, &[1.]).submit().unwrap();
        let reason = if gives_reason { "the engine hung" } else { "Broken pipe" };
        assert_fails(interrupted.wait(), Unavailable, &[reason, "the next call reconnects"]);

        let mut new = puppet.accept(Some(&client)).welcome();
        new.expect(Body::RegisterRegion);
        new.give_model("m");
        let id = new.expect(Body::Infer);
        new.fail(Envelope::new(id), error!(Overloaded, "it arrived"));
        assert_fails(next.wait(), Overloaded, &["it arrived"]);
        let x = x.try_into_mut().unwrap_err();
        drop(old);
        await_writable(&client, x);
    }
}

#[test]
fn a_failure_with_more_to_come_answers_the_call_and_keeps_its_memory() {
    let puppet = Puppet::new();
    let (client, [model], mut peer) = puppet.connect(PATIENCE, ["m"]);
    let (pending, x, id) = lend(&client, &model, &mut peer);
    peer.fail(Envelope { more: true, ..Envelope::new(id) }, error!(DeadlineExceeded, "running"));
    assert_fails(pending.wait(), DeadlineExceeded, &["running"]);
    let x = x.try_into_mut().unwrap_err();
    peer.fail(Envelope::new(id), error!(DeadlineExceeded, "done"));
    await_writable(&client, x);
}

#[test]
fn only_a_refusal_as_unavailable_is_tried_again() {
    let puppet = Puppet::new();
    let (client, [model], _) = puppet.connect(PATIENCE, ["m"]);
    let held = request(&model, &[1.]).submit().unwrap();
    for refusal in [error!(Unavailable, "restarting"), error!(PermissionDenied, "quarantined")] {
        let mut peer = puppet.accept(Some(&client));
        peer.expect(Body::Hello);
        peer.fail(Envelope::default(), refusal);
    }
    assert_fails(held.wait(), PermissionDenied, &["quarantined"]);
}

#[test]
fn a_model_that_is_loading_holds_up_no_other_and_a_crash_meanwhile_fails_its_calls() {
    let puppet = Puppet::new();
    let (client, [slow, quick], _) = puppet.connect(PATIENCE, ["slow", "quick"]);
    let [waiting, _sent] = [&slow, &quick].map(|model| request(model, &[1.]).submit().unwrap());
    let mut peer = puppet.accept(Some(&client)).welcome();
    peer.expect(Body::GetModel);
    peer.give_model("quick");
    peer.expect(Body::Infer);
    assert!(!waiting.is_done());
    drop(peer);
    assert_fails(waiting.wait(), Unavailable, &["reconnects"]);
}

#[test]
fn a_daemon_that_greets_and_hangs_up_every_time_does_not_hold_a_call_for_ever() {
    let puppet = Puppet::new();
    let (client, [model], _) = puppet.connect(Duration::MAX, ["m"]);
    let held = request(&model, &[1.]).submit().unwrap();
    for _ in 0..2 {
        drop(puppet.accept(Some(&client)).welcome());
    }
    assert_fails(held.wait(), Unavailable, &["reconnects"]);
}
