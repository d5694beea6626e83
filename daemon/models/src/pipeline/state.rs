//! Makes the state of a pipeline's steps the pipeline's own. So a sequence takes all of it or none,
//! whichever step fails.

use pillion_config::Definition;
use pillion_runtime::pipeline::graph::Interface;
use pillion_tensor::signature::Port;

/// Each state that its step is given no tensor for becomes an input `STEP:INPUT`, which an output
/// `STEP:OUTPUT` feeds. A step that is skipped passes its state on as it was.
pub fn with_state_of_steps(
    written: &Definition,
    find: &dyn Fn(&str) -> Option<Interface>,
) -> Definition {
    let mut whole = written.clone();
    for (name, model) in written.models() {
        let step = whole.steps.get_mut(name).expect("it is a copy");
        let state = find(model).into_iter().flat_map(|interface| interface.state);
        for (input, output) in state.filter(|it| !written.steps[name].inputs.contains_key(&it.0)) {
            let (outer_input, outer_output) =
                (format!("{name}:{input}"), format!("{name}:{output}"));
            whole.inputs.push(Port::named(&outer_input));
            whole.outputs.insert(outer_output.clone(), format!("{name}.{output}"));
            step.inputs.insert(input, outer_input.clone());
            step.otherwise.entry(output).or_insert_with(|| outer_input.clone());
            whole.state.insert(outer_input, outer_output);
        }
    }
    whole
}
