//! `pillion compile`, and the one compile of `pillion check`.

use std::collections::HashSet;
use std::io;

use itertools::{Itertools, iproduct};
use pillion_memory::device::Gpu;
use pillion_models::compile::{Cache, Recipe, Verdict};
use pillion_models::{Inspected, gpus_for};
use pillion_protocol::{Result, error, fail, printable};
use pillion_runtime::execute::Plan;
use pillion_runtime::programs::show;
use pillion_tensor::Layout;
use pillion_tensor::signature::Port;

use super::inspect::{self, inspect};
use super::place::PlaceFlags;
use super::progress::for_each_model;
use super::shapes::{self, NamedShape};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    models: inspect::Arguments,
    /// A request's shape to compile for, where `pad` does not cover the free axes: 1,3,48,192 for
    /// all inputs, or 'a=1,8 b=1,4'. Repeat it for more
    #[arg(long, value_name = "SHAPES", value_parser = parse_request)]
    shape: Vec<Request>,
    #[command(flatten)]
    place: PlaceFlags,
}

#[derive(Clone)]
pub struct Request(pub Vec<NamedShape>);

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let (config, mut listed) = arguments.models.list()?;
    listed.retain(|_, listed| listed.is_on_an_engine());
    let cache = arguments.place.apply(&config);
    cache.check_writable().map_err(|cause| cannot_store(&cache, &cause))?;
    for_each_model(listed.into_iter(), |name, listed, progress| {
        let (inspected, plan, mut info) = inspect(name, &listed, &config, progress)?;
        let engine = listed.settings.engine.or(config.engine).unwrap_or_default();
        let decision = &inspected.decision;
        if decision.is_to_compile() {
            let programs = programs(&inspected, &plan, &arguments.shape)?;
            info.notes.retain(|note| !note.starts_with("not compiled ahead"));
            info.notes.push(fill(&inspected, &programs, &cache, progress)?);
        } else if let Err(error) = gpus_for(engine) {
            let why = error.message();
            fail!(NotFound, "compiling needs a GPU of the kind that will run the model: {why}");
        } else {
            info.notes.push(format!("nothing to compile, as {}", decision.why));
        }
        Ok(info)
    })
}

/// The programs that requests of these shapes would run on.
fn asked_for(inspected: &Inspected, plan: &Plan, requests: &[Request]) -> Result<Vec<Vec<Layout>>> {
    let ports = &inspected.outer_signature(plan).inputs;
    let specs = ports.iter().map(|port| port.spec()).collect_vec();
    let requests = requests.iter().map(|Request(shapes)| {
        let layouts = shapes::resolve(&specs, shapes, &specs);
        let layouts = layouts.map_err(|cause| error!(InvalidRequest, "{cause}"))?;
        if let Some((port, layout)) = ports.iter().zip(&layouts).find(|it| !it.0.accepts(it.1)) {
            fail!(InvalidRequest, "--shape: input {} does not take {layout}", port.spec());
        }
        // The body of a model that is cut may take only some of them.
        let is_taken = |port: &Port| plan.signature.inputs.iter().any(|it| it.name == port.name);
        Ok(plan
            .padded(ports.iter().zip(layouts).filter(|it| is_taken(it.0)).map(|it| it.1).collect()))
    });
    Ok(plan.for_all_rows(requests.collect::<Result<_>>()?))
}

fn programs(inspected: &Inspected, plan: &Plan, requests: &[Request]) -> Result<Vec<Vec<Layout>>> {
    let asked = asked_for(inspected, plan, requests)?;
    let programs = plan.programs().into_iter().chain(asked).unique().collect_vec();
    if programs.is_empty() {
        fail!(
            InvalidRequest,
            "the model has free axes; set `pad`, or give each shape that it will see with --shape"
        );
    }
    Ok(programs)
}

/// Gives a summary.
fn fill(
    inspected: &Inspected,
    programs: &[Vec<Layout>],
    cache: &Cache,
    progress: &mut dyn FnMut(&str),
) -> Result<String> {
    let recipe = recipe(inspected, cache)?;
    let (mut keys, mut compiled) = (HashSet::new(), 0);
    for ((at, inputs), gpu) in iproduct!(programs.iter().enumerate(), gpus(inspected)) {
        let key = recipe.key(inputs, gpu)?;
        if !keys.insert(key.clone()) {
            continue;
        }
        let built = match recipe.cached(&key) {
            Some(built) => built,
            None => {
                progress(&format!("compiling {}, {} of {}", show(inputs), at + 1, programs.len()));
                let built = recipe.compile(inputs, gpu, &|| true).map_err(|it| it.error)?;
                recipe.store(&key, &built).map_err(|it| cannot_store(cache, &it))?;
                compiled += 1;
                built
            }
        };
        if let Some(objection) = built.verdict.as_ref().and_then(Verdict::objection) {
            fail!(ModelError, "for {}, {objection}", show(inputs));
        }
    }
    let count = keys.len();
    if !keys.iter().all(|key| cache.has(key)) {
        fail!(
            Overloaded,
            "its {count} programs do not fit in the cache together; raise `cache_size`"
        );
    }
    Ok(format!("{count} programs are in the cache, {compiled} of them new"))
}

/// Compiles one program, unless the cache has it, and says how its answers compare with the CPU's.
pub fn compare(
    inspected: &Inspected,
    plan: &Plan,
    requests: &[Request],
    cache: &Cache,
    progress: &mut dyn FnMut(&str),
) -> Result<Vec<String>> {
    let mut candidates = asked_for(inspected, plan, requests)?.into_iter().chain(plan.programs());
    let Some(inputs) = candidates.next() else {
        return Ok(vec!["to compare its answers with ONNX Runtime's, give --shape".into()]);
    };
    let (recipe, gpu, shapes) = (recipe(inspected, cache)?, gpus(inspected)[0], show(&inputs));
    let key = recipe.key(&inputs, gpu)?;
    let built = recipe.cached(&key).map(Ok).unwrap_or_else(|| {
        progress(&format!("compiling {shapes}, to compare its answers"));
        let built = recipe.compile(&inputs, gpu, &|| true).map_err(|it| it.error);
        // Only a later load gains by it.
        built.inspect(|built| _ = recipe.store(&key, built))
    });
    let objection = match built.map(|built| built.verdict) {
        Ok(Some(Verdict::Agrees(outputs))) => {
            let title = format!("for {shapes}, MIGraphX answers as ONNX Runtime does:");
            let lines = outputs.iter().map(|line| printable(&format!("  {line}")));
            return Ok([title].into_iter().chain(lines).collect());
        }
        Ok(verdict) => {
            verdict.and_then(|it| it.objection()).map(|it| format!("for {shapes}, {it}"))
        }
        Err(error) => Some(error.message().to_owned()),
    };
    match objection {
        Some(objection) if !inspected.decision.is_automatic => fail!(ModelError, "{objection}"),
        _ => Ok(Vec::from_iter(
            objection.map(|it| printable(&format!("the CPU would serve it: {it}"))),
        )),
    }
}

fn recipe(inspected: &Inspected, cache: &Cache) -> Result<Recipe> {
    Recipe::new(inspected, inspected.decision.whole().digest()?, cache.clone())
}

/// One `None` for the `ref` target.
fn gpus(inspected: &Inspected) -> Vec<Option<Gpu>> {
    inspected.decision.gpus.iter().copied().map(Some).pad_using(1, |_| None).collect()
}

fn cannot_store(cache: &Cache, cause: &io::Error) -> pillion::Error {
    let folder = cache.folder().map(|folder| format!(" {folder:?}")).unwrap_or_default();
    error!(PermissionDenied, "cannot write to the cache{folder}: {cause}")
}

pub fn parse_request(text: &str) -> anyhow::Result<Request> {
    let words = if text.contains('=') { text.split_whitespace().collect() } else { vec![text] };
    words.into_iter().map(shapes::parse).collect::<anyhow::Result<_>>().map(Request)
}
