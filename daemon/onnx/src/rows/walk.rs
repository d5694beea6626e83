//! Takes values through a graph, and through the functions that it calls.

use std::cell::{Cell, OnceCell};
use std::collections::HashMap;
use std::rc::Rc;

use super::call::{Bindings, Call, resolve};
use super::doubt::{Doubt, Known, doubt, worst};
use super::value::{Stop, Value};
use super::{control, rules};
use crate::operators::is_random;
use crate::proto::{Function, Graph, Model, Node, is_standard};

/// Nested functions and loops multiply the nodes to visit.
const MOST_VISITS: usize = 2_000_000;
const DEEPEST: usize = 48;

pub struct Walk<'a> {
    functions: HashMap<[&'a str; 3], &'a Function>,
    opset: i64,
    pub fixed_rows: Option<i64>,
    pub has_unbatched_inputs: bool,
    /// Of all its runs.
    visits: Cell<usize>,
    /// Even a node that reaches no output is run, and might fail for a row alone.
    pub first_doubt: OnceCell<Rc<Doubt>>,
    /// The `If`s whose condition is taken for granted.
    pub assumed: Vec<(*const Node, bool)>,
    /// An `If` that was the first doubt only because its branches give unlike results.
    pub undecided: Cell<Option<*const Node>>,
}

struct Scope<'a> {
    walk: &'a Walk<'a>,
    values: HashMap<&'a str, Known>,
    outer: Option<&'a Scope<'a>>,
    bindings: &'a Bindings<'a>,
    depth: usize,
    /// No loop or function is around it.
    runs_at_most_once: bool,
}

impl<'a> Walk<'a> {
    pub fn new(model: &'a Model) -> Self {
        let opset =
            model.opsets.iter().find(|it| is_standard(&it.domain)).map_or(0, |it| it.version);
        // An engine would prefer its own operator of such a name.
        let is_own = |it: &&Function| {
            !is_standard(&it.domain)
                && !["ai.onnx.", "com.microsoft"].iter().any(|start| it.domain.starts_with(start))
        };
        let functions = model.functions.iter().filter(is_own);
        let functions = functions.map(|it| ([&*it.domain, &it.name, &it.overload], it)).collect();
        let (fixed_rows, has_unbatched_inputs, visits, first_doubt, assumed, undecided) =
            Default::default();
        Self {
            functions,
            opset,
            fixed_rows,
            has_unbatched_inputs,
            visits,
            first_doubt,
            assumed,
            undecided,
        }
    }

    pub fn run(&self, graph: &Graph, inputs: Vec<(&str, Known)>) -> Vec<Known> {
        let (values, bindings) = (HashMap::new(), &Bindings::new());
        Scope { walk: self, values, outer: None, bindings, depth: 0, runs_at_most_once: true }
            .enter(graph, inputs, true)
    }
}

impl<'a> Scope<'a> {
    /// For a subgraph, whose inputs are given in their order.
    fn call(&self, graph: &Graph, inputs: Vec<Known>, is_branch: bool) -> Vec<Known> {
        let inputs = graph.inputs.iter().map(|input| &*input.name).zip(inputs).collect();
        self.enter(graph, inputs, self.runs_at_most_once && is_branch)
    }

    fn enter(
        &self,
        graph: &Graph,
        inputs: Vec<(&str, Known)>,
        runs_at_most_once: bool,
    ) -> Vec<Known> {
        let stored = graph.initializers.iter().map(|it| (&*it.name, Ok(Value::stored(it))));
        let sparse = graph.sparse_values().map(|it| (&*it.name, Ok(Value::default())));
        let values = stored.chain(sparse).chain(inputs).collect();
        self.walk.visits.set(self.walk.visits.get() + graph.initializers.len());
        let scope =
            Scope { values, outer: Some(self), depth: self.depth + 1, runs_at_most_once, ..*self };
        scope.finish(&graph.nodes, graph.outputs.iter().map(|output| &*output.name))
    }

    fn finish<'n>(
        mut self,
        nodes: &'a [Node],
        outputs: impl Iterator<Item = &'n str>,
    ) -> Vec<Known> {
        // ONNX Runtime takes nodes in any order.
        let mut waiting: Vec<_> = nodes.iter().collect();
        loop {
            let before = waiting.len();
            waiting.retain(|node| self.has_room() && !self.visit(node));
            if waiting.len() == before {
                break;
            }
        }
        let missing = || {
            Err(Rc::new(Doubt::Unproven("its graph is too large or too tangled to follow".into())))
        };
        outputs.map(|name| self.find(name).cloned().unwrap_or_else(missing)).collect()
    }

    fn has_room(&self) -> bool {
        self.depth <= DEEPEST && self.walk.visits.replace(self.walk.visits.get() + 1) < MOST_VISITS
    }

    fn find(&self, name: &str) -> Option<&Known> {
        self.values.get(name).or_else(|| self.outer?.find(name))
    }

    /// False if an input is not there yet.
    fn visit(&mut self, node: &'a Node) -> bool {
        let input = |slot| node.input(slot).map_or(Some(None), |name| self.find(name).map(Some));
        let Some(inputs) = (0..node.inputs.len()).map(input).collect::<Option<Vec<_>>>() else {
            return false;
        };
        let outputs = self.evaluate(node, &inputs);
        let doubt_of_node = outputs.as_ref().map_or_else(|doubt| Some(doubt.clone()), worst);
        if let Some(doubt) = doubt_of_node.filter(|doubt| !doubt.is_failure())
            && self.walk.first_doubt.set(doubt).is_ok()
            && (node.op == "If" && self.runs_at_most_once && outputs.is_ok())
        {
            self.walk.undecided.set(Some(node));
        }
        let output = |at: usize| match &outputs {
            Ok(outputs) => {
                outputs.get(at).cloned().unwrap_or_else(|| Err(doubt(node, Stop::Unclear)))
            }
            Err(doubt) => Err(doubt.clone()),
        };
        let named = node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty());
        self.values.extend(named.map(|(at, name)| (&**name, output(at))));
        true
    }

    fn evaluate(&self, node: &Node, inputs: &[Option<&Known>]) -> Result<Vec<Known>, Rc<Doubt>> {
        if let Some(function) = self.walk.functions.get(&[&*node.domain, &node.op, &node.overload])
        {
            return Ok(self.inline(function, node, inputs));
        }
        let is_shared = inputs.iter().flatten().all(|it| it.as_ref().is_ok_and(Value::is_shared));
        if let Some(stop) =
            rules::mixes_any_rows(&node.op).filter(|_| !is_shared || is_random(&node.op))
        {
            return Err(doubt(node, stop));
        }
        if let Some(inherited) = worst(inputs.iter().copied().flatten()) {
            return Err(inherited);
        }
        let assumed = self.walk.assumed.iter().find(|(it, _)| std::ptr::eq(*it, node));
        let assumed = assumed.filter(|_| is_shared);
        let condition =
            assumed.map(|&(_, it)| Value::small(&[], vec![i64::from(it).into()], false));
        let inputs = inputs.iter().map(|&it| condition.as_ref().or(it?.as_ref().ok())).collect();
        let Walk { opset, fixed_rows, has_unbatched_inputs, .. } = *self.walk;
        let bindings = self.bindings;
        let call = Call { node, inputs, bindings, opset, fixed_rows, has_unbatched_inputs };
        // A subgraph can read any value of the graph around it, and one may come by reference.
        let has_subgraph = node.attributes.iter().any(|it| {
            resolve(it, self.bindings).is_some_and(|it| it.graph.is_some() || !it.graphs.is_empty())
        });
        let outputs = match has_subgraph {
            true => {
                control::apply(&call, &|graph, inputs| self.call(graph, inputs, node.op == "If"))
            }
            false => rules::apply(&call).map(|all| all.into_iter().map(Ok).collect()),
        };
        let check = |output: Known| output?.checked().map_err(|stop| doubt(node, stop));
        match outputs {
            Ok(outputs) => Ok(outputs.into_iter().map(check).collect()),
            // No row reaches it, so its results are the same for all, whatever they are.
            Err(Stop::NoRule | Stop::Unclear)
                if is_shared && !has_subgraph && node.is_standard() && node.op != "Dropout" =>
            {
                Ok(vec![Ok(Value::default()); node.outputs.len()])
            }
            // A loop's body may never run.
            Err(Stop::Fails) if !self.runs_at_most_once => Err(doubt(node, Stop::Unclear)),
            Err(stop) => Err(doubt(node, stop)),
        }
    }

    fn inline(&self, function: &Function, node: &Node, inputs: &[Option<&Known>]) -> Vec<Known> {
        let given =
            node.attributes.iter().filter_map(|it| Some((&*it.name, resolve(it, self.bindings)?)));
        let bindings = &function.defaults.iter().map(|it| (&*it.name, it)).chain(given).collect();
        let inputs = function.inputs.iter().zip(inputs);
        let values = inputs.filter_map(|(name, &input)| Some((&**name, input?.clone()))).collect();
        let scope = Scope {
            walk: self.walk,
            values,
            outer: None,
            bindings,
            depth: self.depth + 1,
            runs_at_most_once: false,
        };
        scope.finish(&function.nodes, function.outputs.iter().map(String::as_str))
    }
}
