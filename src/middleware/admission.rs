//! A guarded request up to the start of its handler. Dropped here, it has done nothing.

use std::{future::poll_fn, mem, sync::Arc};

use axum::{
    BoxError,
    body::{Body, Bytes, HttpBody},
    http::{Request, Response, request::Parts},
};
use futures_util::future::OptionFuture;
use tokio::time::Instant;
use tower::Service;

use super::{
    EventKind, Refusal, RefusalCode, answer,
    body::{Limits, read_whole},
    event::Reporter,
    guard::Guard,
    render,
    running::Running,
};
use crate::{
    request::{Incoming, Problem, describe},
    settings::{Mode, OnDuplicate},
    submission::{self, Attempt, Denial, Reason, Reference, Submission},
};

pub(super) enum Decision<F, E: 'static> {
    Answer(Result<Response<Body>, E>),
    /// The handler runs unguarded.
    Pass(F),
    Run(Running<E>),
}

/// Why a request does not run under a lock of its own.
enum Diversion {
    Unguarded,
    Replay(Box<Response<Body>>),
    Refuse(Refusal),
}

pub(super) struct Admission {
    reporter: Reporter,
    parts: Parts,
    body: Body,
}

impl Admission {
    pub(super) fn new(guard: &Arc<Guard>, rule: usize, parts: Parts, body: Body) -> Self {
        Self { reporter: Reporter::new(guard, rule, &parts), parts, body }
    }

    #[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
    pub(super) fn decide<S, B>(
        mut self,
        mut inner: S,
    ) -> impl Future<Output = Decision<S::Future, S::Error>>
    where
        S: Service<Request<Body>, Response = Response<B>, Future: Send, Error: Send>
            + Send
            + 'static,
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        async move {
            let attempt = match self.admit().await {
                Ok(attempt) => Some(attempt),
                Err(diversion) => match self.divert(diversion) {
                    Some(response) => return Decision::Answer(Ok(response)),
                    None => None,
                },
            };
            let failure = match poll_fn(|cx| inner.poll_ready(cx)).await {
                Ok(()) => {
                    let request = Request::from_parts(self.parts, self.body);
                    return match attempt {
                        Some(attempt) => {
                            Decision::Run(Running::start(self.reporter, attempt, inner, request))
                        }
                        None => Decision::Pass(inner.call(request)),
                    };
                }
                Err(error) => error,
            };
            Box::pin(OptionFuture::from(attempt.map(Attempt::abandon))).await;
            Decision::Answer(Err(failure))
        }
    }

    async fn admit(&mut self) -> Result<Attempt, Diversion> {
        let submission = match self.describe(None) {
            Err(Problem::NeedsBody) => {
                let body = Box::pin(self.read_body()).await?;
                self.describe(Some(&body))
            }
            described => described,
        };
        let submission = submission.map_err(|problem| self.explain_problem(problem))?;
        let submission =
            self.parts.extensions.get().map_or(submission, |outer| submission.inside(outer));
        self.reporter.reference = Some(Reference(submission.lock));

        let policy = self.reporter.policy();
        let started = policy.may_wait().then(Instant::now);
        let admitted = submission::admit(&self.reporter.guard.locker, policy, &submission).await;
        self.reporter.waited = started.map(|started| started.elapsed());
        admitted.map_err(|denial| self.explain_denial(denial))
    }

    fn describe(&self, body: Option<&[u8]>) -> Result<Submission, Problem> {
        describe(
            &Incoming::new(&self.parts, body, &self.reporter.guard.rules),
            self.reporter.policy(),
        )
    }

    /// Whatever happens, the handler can still read the whole body.
    async fn read_body(&mut self) -> Result<Bytes, Diversion> {
        let limits = Limits::for_request(self.reporter.policy());
        let (body, read) =
            read_whole(mem::take(&mut self.body), &self.reporter.guard.budget, limits).await;
        self.body = body;
        read.map(|whole| whole.bytes).map_err(|cause| {
            let (code, detail) = cause.explain(limits);
            Diversion::Refuse(self.refusal(code).with_detail(detail))
        })
    }

    fn refusal(&self, code: RefusalCode) -> Refusal {
        let reference = self.reporter.reference.unwrap_or_else(Reference::unique);
        Refusal::new(code, self.reporter.policy().status, reference)
    }

    fn explain_problem(&self, problem: Problem) -> Diversion {
        Diversion::Refuse(match problem {
            Problem::Anonymous => {
                self.reporter.report(EventKind::Anonymous);
                return Diversion::Unguarded;
            }
            Problem::IdentityRequired => self.refusal(RefusalCode::IdentityRequired),
            Problem::KeyRequired => {
                let source = &self.reporter.policy().idempotency_from.alternatives()[0].label;
                let detail = format!("This request needs an idempotency key, in {source}.");
                self.refusal(RefusalCode::IdempotencyKeyRequired).with_detail(detail)
            }
            Problem::KeyInvalid(cause) => {
                self.refusal(RefusalCode::IdempotencyKeyInvalid).with_detail(cause)
            }
            Problem::Malformed(cause) => {
                self.refusal(RefusalCode::BodyUnreadable).with_detail(cause)
            }
            Problem::NeedsBody => self.refusal(RefusalCode::BodyUnreadable),
        })
    }

    fn explain_denial(&mut self, Denial { reason, reference }: Denial) -> Diversion {
        self.reporter.reference = Some(reference);
        let unreadable = |this: &Self| {
            this.reporter.report(EventKind::UnreadableRecord);
            this.refusal(RefusalCode::OutcomeUnknown)
        };
        Diversion::Refuse(match reason {
            Reason::Replay(stored) => match answer::decode(&stored) {
                Some(response) => return Diversion::Replay(Box::new(response)),
                None => unreadable(self),
            },
            Reason::UnreadableRecord => unreadable(self),
            Reason::InFlight => self.refusal(RefusalCode::InFlight),
            Reason::AlreadySubmitted => self.refusal(RefusalCode::AlreadySubmitted),
            Reason::OutcomeUnknown => self.refusal(RefusalCode::OutcomeUnknown),
            Reason::PayloadMismatch => self.refusal(RefusalCode::PayloadMismatch),
            Reason::TooManyWaiters => self.refusal(RefusalCode::TooManyWaiters),
            Reason::Store(error) => Refusal::of_store(error, reference),
        })
    }

    /// Reports the diversion, and gives the response unless the handler is to run after all.
    fn divert(&self, diversion: Diversion) -> Option<Response<Body>> {
        let (reporter, policy) = (&self.reporter, self.reporter.policy());
        let enforces = policy.mode == Mode::Enforce;
        match diversion {
            Diversion::Unguarded => None,
            Diversion::Replay(response) => {
                reporter.report(if enforces {
                    EventKind::Replayed
                } else {
                    EventKind::WouldReplay
                });
                enforces.then_some(*response)
            }
            Diversion::Refuse(refusal) if enforces => {
                reporter.report(EventKind::Refused(&refusal));
                Some(render::respond(refusal, &self.parts.headers, &reporter.guard.hooks))
            }
            Diversion::Refuse(refusal) => {
                let waits = refusal.code() == RefusalCode::InFlight
                    && policy.on_duplicate != OnDuplicate::Reject;
                reporter.report(if waits {
                    EventKind::WouldWait
                } else {
                    EventKind::WouldRefuse(&refusal)
                });
                None
            }
        }
    }
}
