//! Makes small runs that keep their shapes one prepared call.

use std::hash::{DefaultHasher, Hash, Hasher};

use pillion::{AnyTensor, DType, ErrorKind, Prepared, Response, Result, raw};

use super::Call;
use crate::session::shared_model::Loaded;
use crate::value::SMALL_BYTES;

/// How many like runs in a row are worth preparing.
const FIRST_THRESHOLD: u32 = 4;

/// For each output, the prepared call's tensor that it went to, if it is small.
pub type Places = [Option<AnyTensor>];

#[derive(Default)]
pub struct Repeats {
    prepared: Option<PreparedRun>,
    /// Of the last plain run's names and shapes.
    digest: u64,
    /// How many plain runs in a row had that digest.
    count: u32,
    /// Of prepared calls. Each doubles the threshold.
    failures: u32,
}

/// A prepared call on tensors of its own, to and from which each run copies.
struct PreparedRun {
    call: Prepared,
    inputs: Vec<(String, AnyTensor)>,
    outputs: Vec<String>,
    /// One for each of those. `None` if it is not small.
    places: Vec<Option<AnyTensor>>,
}

impl Repeats {
    /// `None` if a plain call must answer.
    pub fn run(&mut self, call: &Call<'_>) -> Result<Option<(Response, &Places)>> {
        let Some(prepared) = self.prepared.as_ref().filter(|it| it.fits(call)) else {
            return Ok(None);
        };
        for ((_, own), (_, given)) in prepared.inputs.iter().zip(&call.inputs) {
            // SAFETY: both have this type and shape on the host, and no run is in flight.
            unsafe { raw::pointer(own).copy_from(given.data, given.size) };
        }
        self.count = 0;
        match raw::run(&prepared.call) {
            Ok(response) => Ok(self.prepared.as_ref().map(|it| (response, &it.places[..]))),
            Err(error) => {
                // The daemon may still be using its tensors.
                (self.prepared, self.failures) = (None, self.failures.saturating_add(1));
                // A plain call may do better, as when an output's shape depends on values.
                if error.kind() == ErrorKind::Unavailable { Err(error) } else { Ok(None) }
            }
        }
    }

    /// Counts a plain run, and prepares it if it keeps coming.
    pub fn note(&mut self, call: &Call<'_>, loaded: &Loaded, response: &Response) {
        let mut hasher = DefaultHasher::new();
        call.inputs.iter().for_each(|(name, tensor)| (name, &tensor.shape).hash(&mut hasher));
        call.outputs.iter().for_each(|(name, _)| name.hash(&mut hasher));
        let digest = hasher.finish();
        self.count = if digest == self.digest { self.count.saturating_add(1) } else { 1 };
        self.digest = digest;
        if self.count == FIRST_THRESHOLD.saturating_mul(2_u32.saturating_pow(self.failures))
            && let Some(prepared) = PreparedRun::new(call, loaded, response)
        {
            self.prepared = Some(prepared);
        }
    }
}

impl PreparedRun {
    /// `response` is the answer to `call`. `None` if an input is not small, or memory is short.
    fn new(
        call: &Call<'_>,
        Loaded { client, model, .. }: &Loaded,
        response: &Response,
    ) -> Option<Self> {
        let allocate = |dtype: DType, shape: &[usize]| {
            raw::size_of(dtype, shape).ok().filter(|size| (1..=SMALL_BYTES).contains(size))?;
            let tensor = raw::allocate(client, dtype, shape).ok()?;
            raw::view(client, &tensor).map(|view| (tensor, view))
        };
        let (mut request, mut inputs, mut places) = (model.request(), Vec::new(), Vec::new());
        for (name, given) in &call.inputs {
            let (tensor, view) =
                allocate(given.dtype, &given.shape).filter(|_| !given.is_on_gpu)?;
            request = request.input(name, &view);
            inputs.push((name.to_string(), tensor));
        }
        for (name, last) in raw::outputs(response) {
            let last = last.as_ref()?;
            let (tensor, view) = allocate(last.dtype(), last.shape()).unzip();
            request = match view {
                Some(view) => request.output_into(name, &view),
                None => request.output(name),
            };
            places.push(tensor);
        }
        let outputs = raw::outputs(response).iter().map(|(name, _)| name.clone()).collect();
        Some(Self { call: request.prepare().ok()?, inputs, outputs, places })
    }

    fn fits(&self, call: &Call<'_>) -> bool {
        let own = self.inputs.iter().map(|(name, it)| (&**name, it.dtype(), it.shape(), false));
        let given =
            call.inputs.iter().map(|(name, it)| (&**name, it.dtype, &*it.shape, it.is_on_gpu));
        let asked = call.outputs.iter().map(|(name, place)| (&**name, place.is_on_gpu()));
        own.eq(given) && self.outputs.iter().map(|name| (&**name, false)).eq(asked)
    }
}
