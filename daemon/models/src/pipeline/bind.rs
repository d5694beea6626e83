//! Checks a definition against its models, and makes its graph.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pillion_config::{Definition, StepDefinition, Wiring};
use pillion_protocol::{Result, error, fail};
use pillion_repository::proto::ModelConfig;
use pillion_repository::{Listing, ports};
use pillion_runtime::pipeline::graph::{
    Graph, Interface, Scope, Step, StepId, Value, ValueId, Work, in_step,
};
use pillion_runtime::pipeline::{Refit, types};
use pillion_runtime::sequence::{StateMap, StateSettings};
use pillion_tensor::about;
use pillion_tensor::signature::{Port, Signature, find_port};

use super::outline::{self, Reference};
use super::state::with_state_of_steps;

struct Binder<'a> {
    definition: &'a Definition,
    ensemble: Option<&'a ModelConfig>,
    steps: Vec<Step>,
    /// Of the steps whose models are known.
    has_rows: BTreeMap<StepId, bool>,
    /// For each step, all that it could give. `None` if its model is not known.
    outputs: Vec<Option<Vec<Port>>>,
    values: Vec<Value>,
    by_reference: BTreeMap<Reference<'a>, ValueId>,
}

/// A step whose model `find` does not know is taken at its word.
pub fn bind(definition: &Definition, find: &dyn Fn(&str) -> Option<Interface>) -> Result<Graph> {
    bind_listed(definition, None, find)
}

/// As [`bind`], and by Triton's rules if `listing` is an ensemble's.
pub fn bind_listed(
    definition: &Definition,
    listing: Option<&Listing>,
    find: &dyn Fn(&str) -> Option<Interface>,
) -> Result<Graph> {
    let definition = &with_state_of_steps(definition, find);
    let ensemble = listing.map(|it| &it.config).filter(|it| it.is_ensemble());
    let input = |port: &Port| Value { port: port.clone(), scope: None, maker: None, uses: 0 };
    let values = definition.inputs.iter().map(input).collect();
    let by_reference = (0..definition.inputs.len()).map(|at| (Reference::Input(at), at)).collect();
    let (steps, has_rows, outputs) = Default::default();
    let mut binder =
        Binder { definition, ensemble, steps, has_rows, outputs, values, by_reference };
    for (name, step) in outline::order(definition)? {
        let added = match &step.collect {
            Some(tensors) => binder.add_collect(name, tensors),
            None => binder.add_run(name, step, find),
        };
        added.map_err(|error| in_step(name, error))?;
    }
    binder.finish()
}

impl<'a> Binder<'a> {
    fn add_run(
        &mut self,
        name: &'a str,
        written: &'a StepDefinition,
        find: &dyn Fn(&str) -> Option<Interface>,
    ) -> Result<()> {
        let model = written.model.as_deref().unwrap_or(name);
        let (interface, mut inputs) = (find(model), self.wire(&written.inputs)?);
        let mut refits = Vec::new();
        if let Some(interface) = &interface {
            inputs = self.check_inputs(interface, inputs, &mut refits)?;
            self.has_rows.insert(self.steps.len(), interface.has_rows);
        }
        let known = interface.as_ref().and_then(|interface| interface.streams);
        let streams = known == Some(true);
        if streams && (written.cache.is_some() || !written.otherwise.is_empty()) {
            fail!(
                InvalidRequest,
                "{model:?} streams, so the step takes neither `cache` nor `otherwise`"
            );
        }
        let work = Work::Run { model: model.into(), streams, is_known: known.is_some() };
        let mut step = Step { cache: written.cache, refits, ..new_step(name, work, inputs) };
        if let Some(tensor) = written.when.as_ref().or(written.unless.as_ref()) {
            let value = self.value(tensor)?;
            if !types::may_be_a_flag(&self.values[value].port) {
                let spec = self.values[value].port.spec();
                fail!(InvalidRequest, "a condition is one number or bool, got {spec}");
            }
            step.condition = Some((value, written.when.is_some()));
        }
        let stand_ins = self.wire(&written.otherwise)?;
        step.scope =
            self.scope_of(step.needs().chain(stand_ins.iter().map(|&(_, value)| value)))?;
        if let Some(outer) = step.scope.filter(|_| streams) {
            fail!(
                InvalidRequest,
                "it streams, and would do so for each part of step {:?}; put it in a pipeline of its \
                 own that collects it",
                self.steps[outer].name
            );
        }
        self.steps.push(step);
        self.outputs.push(interface.map(|interface| interface.signature.outputs.clone()));
        written.otherwise.keys().zip(stand_ins).try_for_each(|(output, (_, stand_in))| {
            self.add_stand_in(name, output, stand_in).map_err(|error| about("otherwise", error))
        })
    }

    fn add_stand_in(&mut self, step: &'a str, name: &'a str, stand_in: ValueId) -> Result<()> {
        let output = self.output(step, name)?;
        let (own, other) = (&self.values[output].port, &self.values[stand_in].port);
        let either = types::either(own, other);
        let differs =
            || error!(InvalidRequest, "{} cannot stand in for {}", other.spec(), own.spec());
        self.values[output].port = either.ok_or_else(differs)?;
        self.steps.last_mut().into_iter().for_each(|step| step.otherwise.push((output, stand_in)));
        Ok(())
    }

    fn add_collect(&mut self, name: &'a str, tensors: &'a Wiring) -> Result<()> {
        let inputs = self.wire(tensors)?;
        let from = self.scope_of(inputs.iter().map(|&(_, value)| value))?;
        let mut values = inputs.iter().map(|&(_, value)| &self.values[value]);
        let all_are_known = self.steps.iter().all(Step::is_known);
        if let Some(lone) = values.find(|value| value.scope.is_none()).filter(|_| all_are_known) {
            let name = &lone.port.name;
            fail!(InvalidRequest, "{name:?} comes from no stream, so there is nothing to collect");
        }
        let joined =
            |(name, value): &(String, ValueId)| types::joined(name, &self.values[*value].port);
        self.outputs.push(Some(inputs.iter().map(joined).collect()));
        self.steps.push(new_step(name, Work::Collect { from }, inputs));
        tensors.keys().try_for_each(|output| self.output(name, output).map(drop))
    }

    /// Gives them in the model's order. The pipeline's own inputs learn what the model needs.
    fn check_inputs(
        &mut self,
        model: &Interface,
        mut given: Vec<(String, ValueId)>,
        refits: &mut Vec<Option<Refit>>,
    ) -> Result<Vec<(String, ValueId)>> {
        let ports = &model.signature.inputs;
        for (name, _) in &mut given {
            *name = port_called(ports, "input", name)?.name.clone();
        }
        let is_wired = |port: &Port| given.iter().any(|(name, _)| *name == port.name);
        let needed = ports.iter().filter(|port| port.left_out.is_none() || is_wired(port));
        let check = |port: &Port| {
            let Some(&(_, value)) = given.iter().find(|(name, _)| *name == port.name) else {
                fail!(InvalidRequest, "the model's input {} is given no tensor", port.spec());
            };
            let refit = self.refit(value, model.has_rows, port);
            let Value { port: tensor, maker, .. } = &mut self.values[value];
            let refitted = refit.as_ref().map(|it| it.describe(tensor)).filter(|it| it != tensor);
            let Some(both) = types::meet(refitted.as_ref().unwrap_or(tensor), port) else {
                let (taken, given) = (port.spec(), tensor.spec());
                fail!(InvalidRequest, "the model takes {taken}, but is given {given}");
            };
            if maker.is_none() && refitted.is_none() {
                *tensor = both;
            }
            refits.extend(self.ensemble.map(|_| refit));
            Ok((port.name.clone(), value))
        };
        needed.map(check).collect()
    }

    fn refit(&self, value: ValueId, user_has_rows: bool, wanted: &Port) -> Option<Refit> {
        let of_ensemble = self.ensemble?.max_batch_size > 0;
        let maker = self.values[value].maker;
        let has_rows = maker.map_or(Some(&of_ensemble), |step| self.has_rows.get(&step))?;
        Refit::new(*has_rows, user_has_rows, wanted)
    }

    fn output_refits(&self, outputs: &[(String, ValueId)]) -> Result<Vec<Option<Refit>>> {
        let Some(config) = self.ensemble else { return Ok(Vec::new()) };
        let stated = ports::outputs(config)?;
        let refit = |(name, value): &(String, ValueId)| {
            let wanted = &stated.iter().find(|it| it.outer.name == *name)?.outer;
            self.refit(*value, config.max_batch_size > 0, wanted)
        };
        Ok(outputs.iter().map(refit).collect())
    }

    fn wire(&mut self, wiring: &'a Wiring) -> Result<Vec<(String, ValueId)>> {
        wiring.iter().map(|(name, tensor)| Ok((name.clone(), self.value(tensor)?))).collect()
    }

    fn value(&mut self, tensor: &'a str) -> Result<ValueId> {
        match outline::resolve(self.definition, tensor)? {
            Reference::Input(value) => Ok(value),
            Reference::Output { step, name } => self.output(step, name),
        }
    }

    /// Of a step that has been added.
    fn output(&mut self, step: &'a str, name: &'a str) -> Result<ValueId> {
        let reference = Reference::Output { step, name };
        if let Some(&value) = self.by_reference.get(&reference) {
            return Ok(value);
        }
        let maker = self.steps.iter().position(|known| *known.name == *step).unwrap_or_default();
        let (value, full_name) = (self.values.len(), format!("{step}.{name}"));
        let (port, name) = match &self.outputs[maker] {
            None => (Port::named(full_name), name.to_owned()),
            Some(ports) => {
                let own = port_called(ports, "output", name).map_err(|error| {
                    about(format_args!("there is no tensor {full_name:?}"), error)
                })?;
                (types::bare(&full_name, own), own.name.clone())
            }
        };
        let step = &mut self.steps[maker];
        let scope = if step.streams() { Some(maker) } else { step.scope };
        step.outputs.push((name, value));
        self.values.push(Value { port, scope, maker: Some(maker), uses: 0 });
        self.by_reference.insert(reference, value);
        Ok(value)
    }

    fn scope_of(&self, values: impl Iterator<Item = ValueId>) -> Result<Scope> {
        let mut scopes = values.filter_map(|value| self.values[value].scope);
        let first = scopes.next();
        if let Some((one, other)) = first.zip(scopes.find(|&other| Some(other) != first)) {
            let [one, other] = [one, other].map(|step| &self.steps[step].name);
            fail!(
                InvalidRequest,
                "the parts of steps {one:?} and {other:?} cannot be paired; collect one of them"
            );
        }
        Ok(first)
    }

    fn finish(mut self) -> Result<Graph> {
        let named = self.wire(&self.definition.outputs).map_err(|error| about("outputs", error))?;
        let outputs: Vec<_> = named.iter().map(|&(_, value)| value).collect();
        let streamed =
            self.scope_of(outputs.iter().copied()).map_err(|error| about("outputs", error))?;
        if streamed.is_some() && self.definition.cache.is_some() {
            fail!(InvalidRequest, "the pipeline streams, so it takes no `cache`");
        } else if streamed.is_some() && !self.definition.state.is_empty() {
            let inputs = Vec::from_iter(self.definition.state.keys());
            fail!(InvalidRequest, "the pipeline streams, so it cannot keep state for {inputs:?}");
        }
        self.count_uses(&outputs, streamed);
        self.check_collects()?;
        let (may_be_skipped, refits) = (self.may_be_skipped(), self.output_refits(&named)?);
        let output = |(at, &(ref name, value)): (usize, &(String, ValueId))| {
            let describe = if may_be_skipped[value] { types::or_empty } else { types::bare };
            let port = describe(name, &self.values[value].port);
            refits.get(at).into_iter().flatten().fold(port, |port, refit| refit.describe(&port))
        };
        let inputs = self.values[..self.definition.inputs.len()].iter().map(|it| it.port.clone());
        let (mut inputs, ports) =
            (Vec::from_iter(inputs), named.iter().enumerate().map(output).collect());
        self.ensemble.inspect(|config| ports::mark_optional(config, &mut inputs));
        let signature = Arc::new(Signature { inputs, outputs: ports });
        let Self { definition, steps, values, .. } = self;
        let state = StateSettings {
            pairs: definition.state.clone(),
            idle_limit: definition.sequence_timeout,
        };
        // A model that is not known may have state.
        if steps.iter().all(Step::is_known) {
            StateMap::of(&signature, &state)?;
        }
        Ok(Graph { signature, steps, values, outputs, refits, streamed, state })
    }

    fn count_uses(&mut self, outputs: &[ValueId], streamed: Scope) {
        let of_steps = self.steps.iter().flat_map(|step| {
            let user = if let Work::Collect { from } = step.work { from } else { step.scope };
            step.needs().map(move |value| (value, user))
        });
        let uses: Vec<_> = of_steps.chain(outputs.iter().map(|&value| (value, streamed))).collect();
        for (value, user) in uses {
            match user.filter(|_| self.values[value].scope.is_none()) {
                Some(stream) if self.steps[stream].borrowed.contains(&value) => continue,
                Some(stream) => self.steps[stream].borrowed.push(value),
                None => {}
            }
            self.values[value].uses += 1;
        }
    }

    /// A step that collects waits for all that a part waits for.
    fn check_collects(&self) -> Result<()> {
        let earlier = |step: &Step| {
            let from = if let Work::Collect { from } = step.work { from } else { None };
            let borrowed =
                from.into_iter().flat_map(|from| self.steps[from].borrowed.iter().copied());
            step.needs().chain(borrowed).filter_map(|value| self.values[value].maker).collect()
        };
        let earlier: Vec<BTreeSet<StepId>> = self.steps.iter().map(earlier).collect();
        let sorted = outline::sort(&earlier, |at| &self.steps[at].name);
        let rule = "no part of a stream can use what is collected from it";
        sorted.map(drop).map_err(|error| error!(InvalidRequest, "{}; {rule}", error.message()))
    }

    /// For each value.
    fn may_be_skipped(&self) -> Vec<bool> {
        let mut may_be = vec![false; self.values.len()];
        for step in self.steps.iter().filter(|step| step.model().is_some() && !step.streams()) {
            let is_open = step.condition.is_some() || step.inputs.iter().any(|&(_, it)| may_be[it]);
            step.outputs.iter().for_each(|&(_, output)| may_be[output] = is_open);
            step.otherwise.iter().for_each(|&(own, other)| may_be[own] = is_open && may_be[other]);
        }
        may_be
    }
}

/// `#0` is the first, unless one has that name.
fn port_called<'a>(ports: &'a [Port], role: &str, name: &str) -> Result<&'a Port> {
    let by_position = || ports.get(name.strip_prefix('#')?.parse::<usize>().ok()?);
    find_port(ports, role, name, 0).map(|at| &ports[at]).or_else(|error| by_position().ok_or(error))
}

fn new_step(name: &str, work: Work, inputs: Vec<(String, ValueId)>) -> Step {
    let (scope, refits, outputs, condition, otherwise, cache, borrowed) = Default::default();
    let name = name.into();
    Step { name, work, scope, inputs, refits, outputs, condition, otherwise, cache, borrowed }
}
