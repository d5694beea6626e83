//! Providers that the daemon starts.

use std::collections::BTreeSet;
use std::path::Path;

use pillion::ErrorKind::{ModelError, NotFound, Unavailable};
use rustix::process::{Pid, Signal, kill_process};

use crate::*;

const PROVIDER: &str = env!("CARGO_BIN_EXE_test-provider");

fn table(rest: &str) -> String {
    format!("[providers.f]\ncommand = [{PROVIDER:?}, 'f']\n{rest}\n")
}

fn pid(response: &Response) -> u32 {
    response.get::<u32>("pid").unwrap()[0]
}

fn await_end(pid: u32) {
    let stat = Path::new("/proc").join(pid.to_string()).join("stat");
    eventually("the provider has ended", || {
        std::fs::read_to_string(&stat).ok().is_none_or(|it| it.contains(") Z"))
    });
}

#[test]
fn killing_one_under_load_loses_only_its_batch() {
    for count in [1, 2] {
        let daemon = Daemon::configured(&table(&format!("count = {count}")));
        let models = [(); 3].map(|()| daemon.open("f").1);
        let mut killed = BTreeSet::new();
        for _ in 0..4 {
            let send = |x: usize| (x, submit(&models[x % 3], &[x as f32]));
            let mut pending = (0..600).map(send).collect::<Vec<_>>().into_iter();
            let victim = pid(&pending.next().unwrap().1.wait().unwrap());
            assert!(killed.insert(victim));
            kill_process(Pid::from_raw(victim.cast_signed()).unwrap(), Signal::KILL).unwrap();
            let mut lost = 0;
            for (x, pending) in pending {
                match pending.wait() {
                    Ok(response) => assert_eq!(floats(&response, "y"), [2. * x as f32]),
                    failed => {
                        assert_fails(failed, Unavailable, &["provider ended"]);
                        lost += 1;
                    }
                }
            }
            assert!(lost <= 4, "{lost} requests were lost, and a batch has 4");
            await_end(victim);
        }
        eventually("all are back", || daemon.model_status("f")["instances"] == count);
    }
}

#[test]
fn one_that_hangs_is_killed_and_started_again() {
    let daemon = Daemon::configured(&table("env.RUN_TIMEOUT = '2s'"));
    let (_client, model) = daemon.open("f");
    let first = pid(&request(&model, &[1.]).infer().unwrap());
    assert_fails(request(&model, &[f32::INFINITY]).infer(), Unavailable, &["run_timeout"]);
    assert_ne!(pid(&request(&model, &[1.]).infer().unwrap()), first);
    await_end(first);
}

#[test]
fn they_follow_the_configuration_and_end_with_the_daemon() {
    let pipeline =
        format!("[pipelines.outer]\n{}\n[pipelines.p]\n{}", chain(&["p", "p"]), chain(&["f"]));
    let mut daemon = Daemon::configured(&(table("") + &pipeline));
    assert_eq!(call(&daemon.open("outer").1, &[1.]), [4.]);
    assert_eq!(daemon.status()["ready"], true);
    let (client, model) = daemon.open("f");
    let provider = |model: &Model| pid(&request(model, &[1.]).infer().unwrap());
    let first = provider(&model);
    assert!(daemon.reconfigure(&(table("") + &pipeline)));
    assert_eq!(provider(&model), first);
    assert!(daemon.reconfigure(&(table("env.A = 'b'") + &pipeline)));
    await_end(first);
    let second = provider(&model);

    assert!(daemon.reconfigure(""));
    await_end(second);
    eventually("all are gone", || daemon.status()["models"].as_array().unwrap().is_empty());
    assert_fails(client.model("f"), NotFound, &[]);

    assert!(daemon.reconfigure(&(table("") + &pipeline)));
    let third = provider(&daemon.open("f").1);
    daemon.crash(Signal::KILL);
    await_end(third);
    assert_eq!(call(&daemon.open("outer").1, &[1.]), [4.]);
    let fourth = provider(&daemon.open("f").1);
    daemon.signal(Signal::TERM);
    assert!(daemon.await_exit().success());
    await_end(fourth);
}

#[test]
fn one_that_never_offers_is_reported() {
    let daemon = Daemon::configured(&format!(
        "[providers.f]\ncommand = ['./missing']\nstart_timeout = '300ms'\n[pipelines.p]\n{}",
        chain(&["f"])
    ));
    let client = daemon.client();
    assert_fails(client.model("f"), ModelError, &["no provider has offered it within 300ms"]);
    assert_fails(client.model("p"), ModelError, &["step \"s1\"", "no provider has offered"]);
    assert!(daemon.log().contains("cannot run \"./missing\""));
    let _late = Serving::map(&client, "f", &rows(), |x| -x);
    eventually("the pipeline loads", || client.model("p").is_ok());
    assert_eq!(call(&client.model("p").unwrap(), &[1.]), [-1.]);
}
