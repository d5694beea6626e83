//! `ModelStreamInfer`. A request's failure is one more reply, and ends nothing else.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::codec::Outgoing;
use super::infer::{self, Parameters};
use crate::arriving::Arriving;
use crate::fault::{Fault, Result};
use crate::gateway::Connection;
use crate::proto::parameter::Value;
use crate::proto::{InferReply, Parameter, StreamReply};
use crate::responses::Event;
use crate::submit::Pending;

/// Further requests wait in the connection.
const IN_FLIGHT: usize = 1024;
const UNSENT_REPLIES: usize = 16;
/// How far a decoupled model works ahead of what has been sent.
const WINDOW: usize = 16;

type Replies = mpsc::Sender<tonic::Result<Outgoing>>;

/// One request's way back.
struct Responder {
    replies: Replies,
    /// With no outputs.
    bare: InferReply,
    wants_an_empty_end: bool,
}

pub fn serve(
    connection: Arc<Connection>,
    calls: tonic::Streaming<Bytes>,
    arriving: Arc<Arriving>,
) -> ReceiverStream<tonic::Result<Outgoing>> {
    let (replies, unsent) = mpsc::channel(UNSENT_REPLIES);
    tokio::spawn(async move {
        let outcome = tokio::select! {
            outcome = read_all(&connection, calls, &arriving, &replies) => outcome,
            () = replies.closed() => Ok(()),
        };
        if let Err(status) = outcome {
            let _ = replies.send(Err(status)).await;
        }
    });
    ReceiverStream::new(unsent)
}

async fn read_all(
    connection: &Arc<Connection>,
    mut calls: tonic::Streaming<Bytes>,
    arriving: &Arriving,
    replies: &Replies,
) -> tonic::Result<()> {
    let permits = Arc::new(Semaphore::new(IN_FLIGHT));
    // Closed once the last request that has one answer has been given it.
    let mut last_turn = oneshot::channel::<()>().1;
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let bytes = tokio::select! {
            biased;
            next = calls.message() => next?,
            () = connection.gateway.until_stopping() => {
                drop(permit);
                let _all_answered = permits.acquire_many(IN_FLIGHT as u32).await;
                return Err(Fault::stopping().into());
            }
        };
        let Some(bytes) = bytes else { break };
        drop(arriving.take_claims());
        let request = infer::read(bytes)?;
        let flag = request.parameters.get("triton_enable_empty_final_response");
        let responder = Responder {
            replies: replies.clone(),
            bare: InferReply {
                id: request.id.clone(),
                model_name: request.model_name.clone(),
                model_version: request.model_version.clone(),
                ..InferReply::default()
            },
            wants_an_empty_end: flag.is_some_and(|it| it.value == Some(Value::BoolParam(true))),
        };
        let pending = infer::submit(connection, request, WINDOW);
        let is_decoupled = pending.as_ref().is_ok_and(|it| it.model.config.is_decoupled());
        let turns = (!is_decoupled).then(|| {
            let (own, next) = oneshot::channel();
            (std::mem::replace(&mut last_turn, next), own)
        });
        let connection = connection.clone();
        tokio::spawn(async move {
            let reply = async {
                let (earlier, _own_turn) = turns.unzip();
                if let Some(earlier) = earlier {
                    let _ = earlier.await;
                }
                let outcome = tokio::select! {
                    biased;
                    outcome = responder.pass_on(pending) => outcome,
                    () = connection.gateway.until_stopping(), if is_decoupled => Err(Fault::stopping()),
                };
                if let Err(Fault { message, .. }) = outcome {
                    responder.send(responder.bare.clone(), true, message).await;
                }
            };
            tokio::select! {
                biased;
                () = reply => {}
                () = responder.replies.closed() => {}
            }
            drop(permit);
        });
    }
    Ok(())
}

impl Responder {
    async fn pass_on(&self, pending: Result<Pending>) -> Result<()> {
        let mut pending = pending?;
        loop {
            let (tensors, is_final) = match pending.responses.next().await {
                Event::Part(tensors) => (tensors, false),
                Event::Answer(tensors) => (tensors, true),
                Event::End if self.wants_an_empty_end => (Vec::new(), true),
                Event::End => return Ok(()),
                Event::Failed(error) => return Err(error.into()),
            };
            let reply = infer::encode(&pending, self.bare.id.clone(), tensors)?;
            self.send(reply, is_final, String::new()).await;
            if is_final {
                return Ok(());
            }
            pending.responses.credit();
        }
    }

    async fn send(&self, reply: InferReply, is_final: bool, error_message: String) {
        let flag = Parameter { value: Some(Value::BoolParam(is_final)) };
        let parameters = Parameters::from([("triton_final_response".into(), flag)]);
        let reply = StreamReply { error_message, reply: Some(InferReply { parameters, ..reply }) };
        let _ = self.replies.send(Ok(Outgoing::of(reply))).await;
    }
}
