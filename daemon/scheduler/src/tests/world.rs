//! Clients, models and a device on virtual time. Engines are woken only as the daemon wakes them.

use std::ops::RangeBounds;

use fastrand::Rng;

use super::*;

/// Its batches take `fixed + each * rows` milliseconds of a device that they have to themselves.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub fixed: f64,
    pub each: f64,
    pub max_batch: usize,
    pub max_wait: Option<Duration>,
    pub latency_target: Option<Duration>,
    pub engines: usize,
    /// Its rows are padded to a power of two.
    pub has_buckets: bool,
    /// The first runs of each power of two take this many times as long.
    pub cold: &'static [f64],
    /// Each run takes longer by a random share of its time, up to this.
    pub noise: f64,
    /// If present it tunes its threads and engines, and all cores make it this many times as quick.
    pub speedup: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub owner: Owner,
    pub model: usize,
    pub priority: i32,
    pub rows: usize,
    pub class: usize,
    /// Each of its rows, and of those that are padded to it, takes this many times `each`.
    pub length: usize,
    pub habit: Habit,
    pub start: Duration,
}

#[derive(Clone, Copy, Debug)]
pub enum Habit {
    /// Keeps this many requests in flight.
    Flood(usize),
    /// Sends one this long after each answer.
    Polite(Duration),
    /// Sends a `latest_only` one this often for each of this many streams.
    Cameras(Duration, u64),
}

#[derive(Clone, Default)]
pub struct Record {
    /// In milliseconds, by the models' own costs.
    pub device_time: f64,
    pub answered: usize,
    pub replaced: usize,
    pub answered_by_stream: [usize; 16],
    pub longest_wait: Duration,
    /// From each request until its answer, after the first second.
    pub latencies: Vec<Duration>,
    /// The most batches that started while one of its requests waited.
    pub most_passed_by: usize,
    /// For each batch that it led after the first second.
    pub was_below_share: Vec<bool>,
}

#[derive(Clone)]
struct Request {
    client: usize,
    stream: u64,
    arrived: Instant,
    batches_before: usize,
}

struct Engine {
    model: usize,
    /// With the milliseconds of work that are left.
    running: Option<(RunId, Vec<Part<Request>>, f64)>,
    threads: usize,
    wake: Option<Instant>,
}

pub struct World {
    scheduler: Scheduler<Request>,
    pub records: Vec<Record>,
    /// The most milliseconds of work that were on the device at once, after the first second.
    pub most_at_once: f64,
    pub batches: usize,
    /// For each model, the rows of each of its batches.
    pub sizes: Vec<Vec<usize>>,
    /// And the threads.
    pub threads: Vec<Vec<usize>>,
    cores: usize,
    /// For each model, its runs by the logarithm of their bucket.
    runs: Vec<[usize; 16]>,
    random: Rng,
    pub did_suspect_have_company: bool,
    models: Vec<Model>,
    clients: Vec<Client>,
    engines: Vec<Engine>,
    arrivals: Vec<(Instant, usize)>,
    start: Instant,
    now: Instant,
}

impl Model {
    pub fn new(fixed: f64, each: f64, max_batch: usize) -> Self {
        let (max_wait, latency_target, has_buckets, cold, noise, speedup) = Default::default();
        Self {
            fixed,
            each,
            max_batch,
            max_wait,
            latency_target,
            engines: 1,
            has_buckets,
            cold,
            noise,
            speedup,
        }
    }

    fn cost(&self, rows: usize) -> f64 {
        let rows = if self.has_buckets { rows.next_power_of_two() } else { rows };
        self.fixed + self.each * rows as f64
    }
}

impl Client {
    pub fn new(path: [u64; 4], model: usize, habit: Habit) -> Self {
        Self {
            owner: owner(path),
            model,
            priority: 0,
            rows: 1,
            class: 0,
            length: 1,
            habit,
            start: Duration::ZERO,
        }
    }
}

impl World {
    /// Batches that run at once have equal parts of the device.
    pub fn run(models: &[Model], clients: &[Client], is_pipelined: bool, seconds: u64) -> Self {
        Self::with_cores(1, models, clients, is_pipelined, seconds)
    }

    pub fn with_cores(
        cores: usize,
        models: &[Model],
        clients: &[Client],
        is_pipelined: bool,
        seconds: u64,
    ) -> Self {
        let (mut scheduler, start) = (Scheduler::new(SLICE, cores, is_pipelined), Instant::now());
        for model in models {
            let &Model { max_batch, max_wait, latency_target, speedup, .. } = model;
            let (is_elastic, threads) = (speedup.is_some(), cores);
            let tunes_threads = is_elastic && cores > 1;
            let policy = Policy { max_wait, latency_target, ..Policy::new(max_batch) };
            let queue =
                scheduler.add_queue(Policy { is_elastic, threads, tunes_threads, ..policy }, true);
            scheduler.learn(queue, 4, MS.mul_f64(model.cost(1) / speedup.unwrap_or(1.0)));
        }
        let engine = |model| Engine { model, running: None, threads: 0, wake: None };
        let arrivals = clients.iter().enumerate().flat_map(|(at, client)| {
            vec![
                (start + client.start, at);
                if let Habit::Flood(count) = client.habit { count } else { 1 }
            ]
        });
        let mut world = Self {
            scheduler,
            records: vec![Record::default(); clients.len()],
            most_at_once: 0.0,
            batches: 0,
            sizes: vec![Vec::new(); models.len()],
            threads: vec![Vec::new(); models.len()],
            cores,
            runs: vec![[0; _]; models.len()],
            random: Rng::with_seed(1),
            did_suspect_have_company: false,
            models: models.to_vec(),
            clients: clients.to_vec(),
            engines: (0..models.len())
                .flat_map(|at| (0..models[at].engines).map(move |_| engine(at)))
                .collect(),
            arrivals: arrivals.collect(),
            start,
            now: start,
        };
        while world.now < start + Duration::from_secs(seconds) {
            world.step();
        }
        world
    }

    pub fn share(&self, clients: Range<usize>) -> f64 {
        let time =
            |records: &[Record]| records.iter().map(|record| record.device_time).sum::<f64>();
        time(&self.records[clients]) / time(&self.records)
    }

    /// Of the later half of the model's batches, the share that had such a number of rows.
    pub fn settled_share(&self, model: usize, rows: impl RangeBounds<usize>) -> f64 {
        let later = &self.sizes[model][self.sizes[model].len() / 2..];
        later.iter().filter(|size| rows.contains(size)).count() as f64 / later.len() as f64
    }

    /// Of the time that has passed.
    pub fn utilisation(&self) -> f64 {
        self.records.iter().map(|record| record.device_time).sum::<f64>()
            / 1e3
            / (self.now - self.start).as_secs_f64()
    }

    fn step(&mut self) {
        let busy = || self.engines.iter().filter(|engine| engine.running.is_some());
        let crowd =
            (busy().map(|it| it.threads).sum::<usize>() as f64 / self.cores as f64).max(1.0);
        let left = busy().filter_map(|engine| Some(engine.running.as_ref()?.2));
        let ends = left.map(|left| self.now + MS.mul_f64(left * crowd) + Duration::from_nanos(1));
        let wakes = self
            .engines
            .iter()
            .filter(|engine| engine.running.is_none())
            .filter_map(|engine| engine.wake);
        let next = ends.chain(wakes).chain(self.arrivals.iter().map(|&(at, _)| at)).min();
        let next = next.expect("requests wait, and nothing will wake an engine").max(self.now);
        let passed = (next - std::mem::replace(&mut self.now, next)).as_secs_f64() * 1e3;

        for at in 0..self.engines.len() {
            let running = &mut self.engines[at].running;
            running.iter_mut().for_each(|(.., left)| *left -= passed / crowd);
            if let Some((run, parts, _)) = running.take_if(|&mut (.., left)| left <= 0.0) {
                self.finish(at, run, &parts);
            }
        }
        let due: Vec<_> = self.arrivals.extract_if(.., |&mut (at, _)| at <= next).collect();
        due.into_iter().for_each(|(_, client)| self.send(client));
        for at in 0..self.engines.len() {
            if self.engines[at].running.is_none()
                && self.engines[at].wake.is_some_and(|wake| wake <= next)
            {
                self.ask(at);
            }
        }
    }

    fn send(&mut self, client: usize) {
        let Client { owner, model, priority, rows: count, class, length, habit, .. } =
            self.clients[client];
        let streams = match habit {
            Habit::Cameras(period, streams) => {
                self.arrivals.push((self.now + period, client));
                (0..streams).map(Some).collect()
            }
            _ => vec![None],
        };
        for stream in streams {
            let stale = stream.and_then(|stream| {
                self.scheduler.withdraw_stream(model, owner.connection(), stream, |_| true)
            });
            self.records[client].replaced += usize::from(stale.is_some());
            let urgency = Urgency { owner, priority, arrived: self.now, deadline: None, stream };
            let request = Request {
                client,
                stream: stream.unwrap_or(0),
                arrived: self.now,
                batches_before: self.batches,
            };
            let since = stale.map_or(self.now, |(_, since)| since);
            let work =
                Work::Rows { count, bytes_each: 4 * length, class: [class].into_iter().collect() };
            assert!(self.scheduler.push(model, request, work, &urgency, since).is_ok());
        }
        self.ring(model, self.now);
    }

    fn ring(&mut self, model: usize, at: Instant) {
        let free = self
            .engines
            .iter_mut()
            .find(|engine| engine.model == model && engine.running.is_none());
        free.into_iter().for_each(|engine| engine.wake = earliest(engine.wake, Some(at)));
    }

    fn ask(&mut self, at: usize) {
        let model = self.engines[at].model;
        self.engines[at].wake = None;
        let mut parts = Vec::new();
        match self.scheduler.next(model, self.now, &mut parts) {
            Step::Run(run, batch) => {
                if self.now > self.start + Duration::from_secs(1) {
                    self.records[parts[0].request.client]
                        .was_below_share
                        .push(batch.is_below_share);
                }
                for Part { request, .. } in
                    parts.iter().filter(|part| part.rows.as_ref().unwrap().start == 0)
                {
                    let record = &mut self.records[request.client];
                    record.longest_wait = record.longest_wait.max(self.now - request.arrived);
                    record.most_passed_by =
                        record.most_passed_by.max(self.batches - request.batches_before);
                }
                self.batches += 1;
                self.sizes[model].push(count(&parts));
                let cost = self.cost(model, &parts) * self.slowdown(model, count(&parts));
                let speedup = self.models[model].speedup.filter(|_| batch.threads > 1);
                self.engines[at].running = Some((run, parts, cost / speedup.unwrap_or(1.0)));
                self.engines[at].threads = batch.threads;
                self.threads[model].push(batch.threads);
                self.note_company();
                if self.scheduler.queued(model) > 0 {
                    self.ring(model, self.now);
                }
            }
            Step::Wait(until) => self.engines[at].wake = until,
            _ => unreachable!(),
        }
        let others: Vec<_> = self.scheduler.startable(Some(model), self.now).collect();
        others.into_iter().for_each(|(other, at)| self.ring(other, at));
    }

    fn cost(&self, model: usize, parts: &[Part<Request>]) -> f64 {
        let longest = parts.iter().map(|part| self.clients[part.request.client].length).max();
        self.models[model].cost(count(parts) * longest.unwrap())
    }

    fn slowdown(&mut self, model: usize, rows: usize) -> f64 {
        let Model { cold, noise, .. } = self.models[model];
        let runs = &mut self.runs[model][rows.next_power_of_two().ilog2() as usize];
        *runs += 1;
        cold.get(*runs - 1).unwrap_or(&1.0) * (1.0 + noise * self.random.f64())
    }

    fn note_company(&mut self) {
        let running = || self.engines.iter().filter_map(|engine| engine.running.as_ref());
        if self.now > self.start + Duration::from_secs(1) {
            self.most_at_once = self.most_at_once.max(running().map(|&(.., left)| left).sum());
        }
        let clients = || running().flat_map(|(_, parts, _)| parts).map(|part| part.request.client);
        let suspect = clients().find(|&client| self.clients[client].owner.is_suspect);
        self.did_suspect_have_company |=
            suspect.is_some_and(|suspect| clients().any(|client| client != suspect));
    }

    fn finish(&mut self, at: usize, run: RunId, parts: &[Part<Request>]) {
        self.scheduler.finish(run, self.now);
        let model = self.engines[at].model;
        if let Some(threads) = self.scheduler.take_threads_to_open(model) {
            self.scheduler.note_opened(model, threads, self.now);
        }
        self.engines[at].wake = Some(self.now);
        let each = self.cost(self.engines[at].model, parts) / count(parts) as f64;
        for Part { request, rows } in parts {
            let (rows, record) = (rows.as_ref().unwrap(), &mut self.records[request.client]);
            let Client { rows: all, habit, .. } = self.clients[request.client];
            record.device_time += each * rows.len() as f64;
            if rows.end == all {
                record.answered += 1;
                if self.now > self.start + Duration::from_secs(1) {
                    record.latencies.push(self.now - request.arrived);
                }
                record.answered_by_stream[request.stream as usize] += 1;
                match habit {
                    Habit::Flood(_) => self.arrivals.push((self.now + MS / 50, request.client)),
                    Habit::Polite(pause) => self.arrivals.push((self.now + pause, request.client)),
                    Habit::Cameras(..) => {}
                }
            }
        }
    }
}

fn count(parts: &[Part<Request>]) -> usize {
    parts.iter().map(|part| part.rows.as_ref().unwrap().len()).sum()
}
