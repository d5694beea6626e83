use std::io;

use pillion_models::compile::{Cache, Recipe};
use pillion_models::{Inspected, gpus_for};
use pillion_protocol::{Result, error, fail};
use pillion_runtime::execute::Plan;
use pillion_runtime::programs::show;
use pillion_tensor::Layout;

use super::check;
use super::place::PlaceFlags;
use super::progress::for_each_model;
use super::shapes::{self, NamedShape};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    models: check::Arguments,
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
        let inspected = check::inspect(&listed, &config, progress)?;
        let plan = inspected.plan(&inspected.signature()?)?;
        let mut info = inspected.describe(name.to_owned(), &plan);
        let decision = &inspected.decision;
        if decision.is_to_compile() {
            info.notes.retain(|note| !note.starts_with("not compiled ahead"));
            info.notes.push(fill(
                &inspected,
                &programs(&plan, &arguments.shape)?,
                &cache,
                progress,
            )?);
        } else if let Err(reason) =
            gpus_for(listed.settings.engine.or(config.engine).unwrap_or_default())
        {
            fail!(
                NotFound,
                "compiling needs a GPU of the kind that will run the model: {}",
                reason.message()
            );
        } else {
            info.notes.push(format!("nothing to compile, as {}", decision.why));
        }
        Ok(info)
    })
}

fn programs(plan: &Plan, requests: &[Request]) -> Result<Vec<Vec<Layout>>> {
    let requests = requests.iter().map(|Request(shapes)| {
        let specs: Vec<_> = plan.signature.inputs.iter().map(|port| port.spec()).collect();
        let layouts = shapes::resolve(&specs, shapes, &specs)
            .map_err(|cause| error!(InvalidRequest, "{cause}"))?;
        match plan
            .signature
            .inputs
            .iter()
            .zip(&layouts)
            .find(|(port, layout)| !port.accepts(layout))
        {
            Some((port, layout)) => {
                fail!(InvalidRequest, "--shape: input {} does not take {layout}", port.spec())
            }
            None => Ok(plan.padded(layouts)),
        }
    });
    let mut programs = plan.programs();
    for program in plan.for_all_rows(requests.collect::<Result<_>>()?) {
        if !programs.contains(&program) {
            programs.push(program);
        }
    }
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
    let decision = &inspected.decision;
    let recipe = Recipe::new(inspected, decision.source.digest()?, cache.clone())?;
    let gpus: Vec<_> = decision
        .gpus
        .iter()
        .copied()
        .map(Some)
        .chain(decision.gpus.is_empty().then_some(None))
        .collect();
    let (mut keys, mut compiled) = (Vec::new(), 0);
    for (at, inputs) in programs.iter().enumerate() {
        for &gpu in &gpus {
            let key = recipe.key(inputs, gpu)?;
            if !keys.contains(&key) && recipe.cached(&key).is_none() {
                progress(&format!("compiling {}, {} of {}", show(inputs), at + 1, programs.len()));
                let program = recipe.compile(inputs, gpu, &|| true).map_err(|it| it.error)?;
                cache
                    .store(&key, &program.file.bytes)
                    .map_err(|cause| cannot_store(cache, &cause))?;
                compiled += 1;
            }
            keys.extend((!keys.contains(&key)).then_some(key));
        }
    }
    if !keys.iter().all(|key| cache.has(key)) {
        fail!(
            Overloaded,
            "its {} programs do not fit in the cache together; raise `cache_size`",
            keys.len()
        );
    }
    Ok(format!("{} programs are in the cache, {compiled} of them new", keys.len()))
}

fn cannot_store(cache: &Cache, cause: &io::Error) -> pillion::Error {
    let folder = cache.folder().map(|folder| format!(" {folder:?}")).unwrap_or_default();
    error!(PermissionDenied, "cannot write to the cache{folder}: {cause}")
}

pub fn parse_request(text: &str) -> anyhow::Result<Request> {
    let words = if text.contains('=') { text.split_whitespace().collect() } else { vec![text] };
    words.into_iter().map(shapes::parse).collect::<anyhow::Result<_>>().map(Request)
}
