use std::fmt;
use std::sync::Arc;

use pillion_protocol::{ModelInfo, Result};

use crate::gpu::OutputSizes;
use crate::link::{Claim, Link, Reply, ServedModel};
use crate::load::ModelSource;
use crate::sequence::SequenceId;
use crate::{Request, Sequence};

/// A model that the daemon serves. Requests go to that very model or fail, whatever crashes or
/// restarts. It follows a deliberate swap of its name, unless it was loaded with no name.
#[derive(Clone)]
pub struct Model {
    pub(crate) link: Arc<Link>,
    pub(crate) claim: Arc<Claim>,
    pub(crate) info: Arc<ModelInfo>,
    /// Present if its requests are those of a sequence.
    pub(crate) sequence: Option<Arc<SequenceId>>,
    pub(crate) is_pinned: bool,
    pub(crate) is_resent: bool,
    pub(crate) sizes: Arc<OutputSizes>,
}

impl Model {
    /// `source` is what this client loaded it from.
    pub(crate) fn new(
        link: &Arc<Link>,
        reply: Reply,
        source: Option<Arc<ModelSource>>,
    ) -> Result<Self> {
        let Reply::Model(info, connection) = reply else { return reply.unexpected() };
        let link = link.clone();
        let is_pinned = source.as_ref().is_some_and(|source| source.name.is_none());
        let served = ServedModel::new(&info, is_pinned, source);
        let id = link.outbox.lock().add_model(link.new_id(), served, connection);
        let (claim, sizes) = (Arc::new(link.claim(id)), Arc::default());
        let (info, sequence) = (info.into(), None);
        Ok(Self { claim, link, info, sequence, is_pinned, is_resent: false, sizes })
    }

    /// Its name, inputs and outputs, as they were when it was found.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// Starts a request with no inputs, which asks for every output.
    pub fn request(&self) -> Request<'_> {
        Request::new(self)
    }

    /// Starts a sequence whose state is zeros. [`Request::start_sequence`] takes first values.
    pub fn sequence(&self) -> Result<Sequence> {
        self.request().start_sequence()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model({:?})", self.info.name)
    }
}
