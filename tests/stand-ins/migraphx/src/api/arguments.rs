//! Arguments, and collections of them.

use std::sync::Arc;

use parking_lot::Mutex;
use stand_in_machine::Event;

use super::{Out, Text, item};
use crate::error::pass;
use crate::handle::Handle;
use crate::run::{Argument, Parameters};
use crate::shape::Shape;

pub type Arguments = Vec<Arc<Argument>>;

export! {
    fn argument_create(out: Out<Handle<Argument>>, shape: Handle<Shape>, address: usize) {
        out.set(Handle::new(Argument { shape: shape.get()?, address, _owner: None }))
    }

    fn argument_shape(out: Out<Handle<Shape>>, argument: Handle<Argument>) {
        out.set(argument.lend(&argument.get()?.shape))
    }

    fn argument_buffer(out: Out<usize>, argument: Handle<Argument>) {
        out.set(argument.get()?.address)
    }

    fn argument_destroy(argument: Handle<Argument>) {
        argument.destroy()
    }

    fn arguments_size(out: Out<usize>, arguments: Handle<Arguments>) {
        out.set(arguments.get()?.len())
    }

    fn arguments_get(out: Out<Handle<Argument>>, arguments: Handle<Arguments>, index: usize) {
        out.set(arguments.lend(item(&arguments.get()?, index)?))
    }

    fn arguments_destroy(arguments: Handle<Arguments>) {
        arguments.destroy()
    }

    fn program_parameters_create(out: Out<Handle<Mutex<Parameters>>>) {
        out.set(Handle::new(Mutex::default()))
    }

    fn program_parameters_add(
        parameters: Handle<Mutex<Parameters>>,
        name: Text,
        argument: Handle<Argument>,
    ) {
        let (name, argument) = (name.read(), argument.get()?);
        pass(Event::new("bind").detail(&name).pointers([argument.address]))?;
        parameters.get()?.lock().insert(name, argument);
        Ok(())
    }

    fn program_parameters_destroy(parameters: Handle<Mutex<Parameters>>) {
        parameters.destroy()
    }
}
