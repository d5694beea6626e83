//! Handles are numbers that are never reused, so one that is stale or of the wrong kind is caught.

use std::any::{Any, type_name};
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::MACHINE;
use crate::error::{Error, Result};

#[repr(transparent)]
pub struct Handle<T>(usize, PhantomData<T>);

struct Entry {
    object: Arc<dyn Any + Send + Sync>,
    /// Handles to parts of the object, which end with it.
    lent: Vec<usize>,
    is_owned: bool,
}

struct Table {
    last: usize,
    entries: BTreeMap<usize, Entry>,
}

static TABLE: Mutex<Table> = Mutex::new(Table { last: 0x1000, entries: BTreeMap::new() });

impl Table {
    fn insert(&mut self, object: Arc<dyn Any + Send + Sync>, is_owned: bool) -> usize {
        self.last += 16;
        self.entries.insert(self.last, Entry { object, lent: Vec::new(), is_owned });
        self.last
    }

    fn remove(&mut self, id: usize) {
        for part in self.entries.remove(&id).map(|entry| entry.lent).unwrap_or_default() {
            self.remove(part);
        }
    }
}

impl<T: Any + Send + Sync> Handle<T> {
    pub fn new(object: T) -> Self {
        Handle(TABLE.lock().insert(Arc::new(object), true), PhantomData)
    }

    pub fn get(&self) -> Result<Arc<T>> {
        if self.0 == 0 {
            return Err(Error::null_pointer());
        }
        let object = TABLE.lock().entries.get(&self.0).map(|entry| entry.object.clone());
        Ok(object.and_then(|object| object.downcast().ok()).unwrap_or_else(|| Self::stale()))
    }

    /// A handle to a part of this object.
    pub fn lend<P: Any + Send + Sync>(&self, part: &Arc<P>) -> Handle<P> {
        let mut table = TABLE.lock();
        let owner = table.entries.get(&self.0).unwrap_or_else(|| Self::stale());
        let is_part =
            |id: &usize| std::ptr::addr_eq(Arc::as_ptr(&table.entries[id].object), &**part);
        let id = owner.lent.iter().copied().find(is_part).unwrap_or_else(|| {
            let id = table.insert(part.clone(), false);
            table.entries.get_mut(&self.0).unwrap().lent.push(id);
            id
        });
        Handle(id, PhantomData)
    }

    pub fn destroy(self) -> Result {
        // Dropping the object may wait for the GPU, so it outlasts the table's lock.
        let Ok(_object) = self.get() else { return Ok(()) };
        let mut table = TABLE.lock();
        if !table.entries.get(&self.0).is_some_and(|entry| entry.is_owned) {
            MACHINE.violation(format!("a borrowed {} was destroyed", type_name::<T>()));
        }
        table.remove(self.0);
        Ok(())
    }

    fn stale() -> ! {
        MACHINE.violation(format!("a handle is not that of a live {}", type_name::<T>()))
    }
}
