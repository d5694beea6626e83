//! One client's requests to one model, which take no time.

use proptest::prelude::*;

use super::*;

/// A queue of numbered requests, on a clock that counts milliseconds.
struct Rig {
    scheduler: Scheduler<usize>,
    queue: QueueId,
    start: Instant,
    /// Of the last batch.
    parts: Vec<Part<usize>>,
}

impl Rig {
    fn new(max_batch: usize, max_wait: u32) -> Self {
        let mut scheduler = Scheduler::new(SLICE, 1, false);
        let queue = scheduler
            .add_queue(Policy { max_wait: Some(max_wait * MS), ..Policy::new(max_batch) }, true);
        Self { scheduler, queue, start: Instant::now(), parts: Vec::new() }
    }

    fn at(&self, ms: u32) -> Instant {
        self.start + ms * MS
    }

    fn urgency(&self, arrived: u32) -> Urgency {
        Urgency {
            owner: owner([1, 1, 1, 1]),
            priority: 0,
            arrived: self.at(arrived),
            deadline: None,
            stream: None,
        }
    }

    fn push(&mut self, id: usize, work: Work, arrived: u32) {
        self.offer(id, work, self.urgency(arrived)).unwrap();
    }

    fn offer(&mut self, id: usize, work: Work, urgency: Urgency) -> Result<(), usize> {
        self.scheduler.push(self.queue, id, work, &urgency, urgency.arrived).map_err(|(id, _)| id)
    }

    fn next(&mut self, now: u32) -> Step<usize> {
        self.parts.clear();
        let step = self.scheduler.next(self.queue, self.at(now), &mut self.parts);
        if let Step::Run(run, _) = step {
            self.scheduler.finish(run, self.at(now));
        }
        step
    }

    /// The next step as text, such as `full 1:0..2 2:0..1`.
    fn step(&mut self, now: u32) -> String {
        match self.next(now) {
            Step::Run(_, batch) => {
                self.parts.iter().fold(batch.reason.to_string(), |text, part| {
                    let rows =
                        part.rows.as_ref().map_or("whole".into(), |rows| format!("{rows:?}"));
                    format!("{text} {}:{rows}", part.request)
                })
            }
            Step::Wait(Some(due)) => format!("until {}", (due - self.start).as_millis()),
            Step::Wait(None) => "Idle".into(),
            other => format!("{other:?}"),
        }
    }
}

#[test]
fn a_free_engine_starts_at_once_and_a_batch_forms_while_it_is_busy() {
    let mut rig = Rig::new(8, 0);
    rig.push(1, rows(1, 0), 0);
    assert_eq!(rig.step(0), "idle 1:0..1");
    rig.push(2, rows(2, 0), 1);
    rig.push(3, rows(1, 0), 2);
    assert_eq!(rig.step(5), "idle 2:0..2 3:0..1");
    assert_eq!(rig.step(9), "Idle");
}

#[test]
fn a_batch_waits_for_its_oldest_request_unless_it_fills() {
    let mut rig = Rig::new(3, 10);
    rig.push(1, rows(1, 0), 0);
    rig.push(2, rows(1, 0), 4);
    assert_eq!(rig.step(9), "until 10");
    assert_eq!(rig.step(10), "waited 1:0..1 2:0..1");
    rig.push(3, rows(2, 0), 11);
    rig.push(4, rows(2, 0), 12);
    assert_eq!(rig.step(12), "full 3:0..2");
    assert_eq!(rig.step(12), "until 22");
}

#[test]
fn a_batch_is_full_by_the_rows_of_one_class() {
    let is_full = |works: Vec<Work>| {
        let mut rig = Rig::new(4, 10);
        works.into_iter().for_each(|work| rig.push(0, work, 0));
        rig.scheduler.has_full_batch(rig.queue)
    };
    assert!(!is_full(vec![]) && !is_full(vec![rows(3, 0)]));
    assert!(!is_full((0..4).map(|class| rows(3, class)).collect()));
    assert!(is_full(vec![rows(4, 0)]) && is_full(vec![rows(1, 1), rows(3, 0), rows(1, 0)]));
    assert!(is_full(vec![Work::Whole { bytes: 4 }]));
    assert!(is_full(vec![Work::Rows {
        count: 2,
        bytes_each: BATCH_BYTES / 2,
        class: Class::new()
    }]));
}

#[test]
fn a_full_class_does_not_wait_behind_an_older_one() {
    let mut rig = Rig::new(2, 10);
    rig.push(1, rows(1, 0), 0);
    rig.push(2, rows(2, 1), 1);
    assert_eq!(rig.step(1), "full 2:0..2");
    assert_eq!(rig.step(1), "until 10");
}

#[test]
fn a_large_request_is_split_and_its_tail_shares_a_batch() {
    let mut rig = Rig::new(4, 0);
    rig.push(1, rows(9, 0), 0);
    rig.push(2, rows(1, 0), 0);
    let steps = [rig.step(0), rig.step(0), rig.step(0)];
    assert_eq!(steps, ["full 1:0..4", "full 1:4..8", "idle 1:8..9 2:0..1"]);
}

#[test]
fn whole_and_empty_requests_run_alone_without_waiting() {
    let mut rig = Rig::new(4, 10);
    rig.push(1, Work::Whole { bytes: 4 }, 0);
    rig.push(2, rows(0, 0), 1);
    assert_eq!([rig.step(1), rig.step(1)], ["unbatched 1:whole", "empty 2:0..0"]);
}

#[test]
fn large_rows_stop_a_batch_before_max_batch() {
    let mut rig = Rig::new(8, 10);
    for id in 0..3 {
        rig.push(id, Work::Rows { count: 1, bytes_each: BATCH_BYTES / 2, class: Class::new() }, 0);
    }
    assert_eq!(rig.step(0), "full 0:0..1 1:0..1");
}

#[test]
fn priority_goes_before_age_within_and_between_classes() {
    let mut rig = Rig::new(1, 0);
    for (id, class, priority) in [(1, 0, 0), (2, 1, 1), (3, 0, 2), (4, 1, 0)] {
        let urgency = Urgency { priority, ..rig.urgency(id as u32) };
        rig.offer(id, rows(1, class), urgency).unwrap();
    }
    let steps = [(); 4].map(|()| rig.step(5));
    assert_eq!(steps, ["full 3:0..1", "full 2:0..1", "full 1:0..1", "full 4:0..1"]);
}

#[test]
fn a_timeout_cuts_the_wait_short_and_expired_work_never_runs() {
    let mut rig = Rig::new(8, 100);
    rig.offer(1, rows(1, 0), Urgency { deadline: Some(rig.at(20)), ..rig.urgency(0) }).unwrap();
    assert_eq!([rig.step(0), rig.step(10)], ["until 10", "deadline 1:0..1"]);
    rig.offer(2, rows(1, 0), Urgency { deadline: Some(rig.at(30)), ..rig.urgency(10) }).unwrap();
    assert_eq!([rig.step(30), rig.step(30)], ["Expired([2])", "Idle"]);
}

#[test]
fn closing_flushes_what_is_queued_and_refuses_the_rest() {
    let mut rig = Rig::new(8, 100);
    rig.push(1, rows(1, 0), 0);
    rig.push(2, rows(1, 0), 0);
    assert_eq!(rig.scheduler.withdraw(1, |&id| id == 1), [1]);
    rig.scheduler.close(rig.queue);
    assert_eq!(rig.offer(3, Work::Whole { bytes: 4 }, rig.urgency(0)), Err(3));
    assert_eq!([rig.step(0), rig.step(0)], ["draining 2:0..1", "Stop"]);
}

#[test]
fn an_engine_is_woken_to_stop_however_its_closed_queue_empties() {
    let ways: [fn(&mut Rig); 3] = [
        |rig| _ = rig.scheduler.withdraw(1, |_| true),
        |rig| _ = rig.scheduler.withdraw_stream(rig.queue, 1, 7, |_| true),
        |rig| _ = rig.scheduler.expire(rig.at(5)),
    ];
    for empty in ways {
        let mut rig = Rig::new(8, 100);
        let urgency = Urgency { deadline: Some(rig.at(5)), stream: Some(7), ..rig.urgency(0) };
        rig.offer(1, rows(1, 0), urgency).unwrap();
        rig.scheduler.close(rig.queue);
        empty(&mut rig);
        let woken: Vec<_> = rig.scheduler.startable(None, rig.at(5)).collect();
        assert_eq!(woken, [(rig.queue, rig.at(5))]);
        assert_eq!(rig.step(5), "Stop");
        rig.scheduler.remove_queue(rig.queue);
        assert_eq!(rig.scheduler.startable(None, rig.at(5)).count(), 0);
    }
}

proptest! {
    /// The engine takes no time here, so nothing may wait longer than `max_wait`.
    #[test]
    fn every_row_runs_once_in_order_in_time_and_with_its_own_kind(
        max_batch in 1..6_usize,
        max_wait in 0..5_u32,
        requests in prop::collection::vec((0..3_u32, 0..14_usize, 0..3_usize, 0..2_i32), 1..30),
    ) {
        let mut rig = Rig::new(max_batch, max_wait);
        let arrivals: Vec<u32> = requests.iter().scan(0, |now, request| { *now += request.0; Some(*now) }).collect();
        let mut served = vec![None; requests.len()];
        for now in 0..=arrivals[arrivals.len() - 1] + max_wait {
            for (id, &(_, count, class, priority)) in requests.iter().enumerate().filter(|(id, _)| arrivals[*id] == now) {
                rig.offer(id, rows(count, class), Urgency { priority, ..rig.urgency(now) }).unwrap();
            }
            while let Step::Run(..) = rig.next(now) {
                let mut total = 0;
                for Part { request: id, rows } in &rig.parts {
                    let rows = rows.clone().unwrap();
                    prop_assert_eq!(requests[*id].2, requests[rig.parts[0].request].2);
                    prop_assert_eq!(rows.start, served[*id].replace(rows.end).unwrap_or(0));
                    prop_assert!(rows.len() == requests[*id].1 || requests[*id].1 > max_batch);
                    prop_assert!(now <= arrivals[*id] + max_wait);
                    total += rows.len();
                }
                prop_assert!(total <= max_batch);
            }
        }
        prop_assert_eq!(served, requests.iter().map(|request| Some(request.1)).collect::<Vec<_>>());
        prop_assert_eq!(rig.scheduler.queued(rig.queue), 0);
    }
}
