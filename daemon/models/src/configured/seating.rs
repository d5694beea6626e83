//! Which of a model's sequences has which slot, and which wait for one. It does no I/O.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use pillion_repository::sequences::Id;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    /// That of one instance of a `model.py`.
    pub process: u32,
    pub slot: usize,
}

/// The instances that there are now, and the slots of each.
pub struct Capacity {
    pub processes: Vec<u32>,
    pub slots: usize,
}

/// Each sequence has a serial number, and a `T` to reach it by.
pub struct Seating<T> {
    open: HashMap<u64, Open<T>>,
    /// An id is used again by a new start, which waits until the earlier ones have gone.
    by_id: HashMap<Id, VecDeque<u64>>,
    /// By rank and serial number.
    backlog: BTreeSet<(u64, u64)>,
    taken: HashSet<Place>,
}

struct Open<T> {
    handle: T,
    id: Id,
    rank: u64,
    /// It has been given its last request.
    has_ended: bool,
    place: Option<Place>,
}

impl<T: Clone> Seating<T> {
    pub fn new() -> Self {
        let (open, by_id, backlog, taken) = Default::default();
        Self { open, by_id, backlog, taken }
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    /// Gives the one that had this id so far, which gets no further request.
    pub fn add(&mut self, serial: u64, id: &Id, handle: T) -> Option<T> {
        let earlier = self.find(id, false);
        let queue = self.by_id.entry(id.clone()).or_default();
        // One that starts over keeps its turn, as it keeps its slot in Triton.
        let last = queue.back().filter(|_| earlier.is_some());
        let rank = last.map_or(serial, |last| self.open[last].rank);
        self.backlog.extend(queue.is_empty().then_some((rank, serial)));
        queue.push_back(serial);
        self.open
            .insert(serial, Open { handle, id: id.clone(), rank, has_ended: false, place: None });
        earlier
    }

    /// The one that takes the requests of `id`. If this one `ends` it, none does afterwards.
    pub fn find(&mut self, id: &Id, ends: bool) -> Option<T> {
        let open = self.open.get_mut(self.by_id.get(id)?.back()?).filter(|it| !it.has_ended)?;
        open.has_ended = ends;
        Some(open.handle.clone())
    }

    /// None of its requests is left. Gives whether any other waits.
    pub fn remove(&mut self, serial: u64) -> bool {
        let Some(Open { id, rank, place, .. }) = self.open.remove(&serial) else { return false };
        self.backlog.remove(&(rank, serial));
        place.inspect(|place| _ = self.taken.remove(place));
        let mut queue = self.by_id.remove(&id).unwrap_or_default();
        let was_first = queue.front() == Some(&serial);
        queue.retain(|&other| other != serial);
        if let Some(&next) = queue.front() {
            self.backlog.extend(was_first.then(|| (self.open[&next].rank, next)));
            self.by_id.insert(id, queue);
        }
        !self.backlog.is_empty()
    }

    /// Gives those that can run from now on. With no `capacity`, they need no place.
    pub fn admit(&mut self, capacity: Option<&Capacity>) -> Vec<T> {
        let mut admitted = Vec::new();
        while let Some(&(_, serial)) = self.backlog.first() {
            let place = match capacity.map(|it| self.free_place(it)) {
                Some(None) => break,
                place => place.flatten(),
            };
            self.backlog.pop_first();
            self.taken.extend(place);
            admitted.extend(self.open.get_mut(&serial).map(|open| {
                open.place = place;
                open.handle.clone()
            }));
        }
        admitted
    }

    pub fn place(&self, serial: u64) -> Option<Place> {
        self.open.get(&serial)?.place
    }

    pub fn all(&self) -> Vec<T> {
        self.open.values().map(|open| open.handle.clone()).collect()
    }

    pub fn backlog(&self) -> Vec<T> {
        self.backlog.iter().map(|(_, serial)| self.open[serial].handle.clone()).collect()
    }

    /// The lowest slot, which spreads sequences over instances and keeps batches short.
    fn free_place(&self, Capacity { processes, slots }: &Capacity) -> Option<Place> {
        let of_slot = |slot| processes.iter().map(move |&process| Place { process, slot });
        let mut places = (0..self.taken.len().saturating_add(1).min(*slots)).flat_map(of_slot);
        places.find(|place| !self.taken.contains(place))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_place_or_id_is_had_twice_and_none_waits_beside_a_free_place() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let capacity = Capacity { processes: vec![7, 8], slots: random.usize(1..4) };
            let (mut seating, mut open, mut running) = (Seating::new(), Vec::new(), Vec::new());
            for serial in 0..300 {
                let id = Id::Number(random.u64(..9));
                match random.u8(..5) {
                    0 | 1 => {
                        seating.add(serial, &id, serial);
                        open.push((serial, id));
                    }
                    2 => _ = seating.find(&id, true),
                    _ if open.is_empty() => {}
                    _ => {
                        let (gone, _) = open.remove(random.usize(..open.len()));
                        running.retain(|&other| other != gone);
                        seating.remove(gone);
                    }
                }
                running.extend(seating.admit(Some(&capacity)));
                let places: HashSet<_> = running.iter().flat_map(|&it| seating.place(it)).collect();
                let first_of = |id| open.iter().find(|(_, other)| other == id).map(|it| it.0);
                let firsts: HashSet<_> = open.iter().flat_map(|(_, id)| first_of(id)).collect();
                assert!(running.iter().all(|it| firsts.contains(it)), "seed {seed}");
                assert_eq!(places.len(), running.len(), "seed {seed}");
                assert_eq!(running.len(), firsts.len().min(2 * capacity.slots), "seed {seed}");
            }
            open.iter().for_each(|&(serial, _)| _ = seating.remove(serial));
            assert!(
                seating.by_id.is_empty() && seating.taken.is_empty() && seating.backlog.is_empty()
            );
        }
    }
}
