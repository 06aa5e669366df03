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
    EventKind, LeaseView, Refusal, RefusalCode, answer,
    body::{Limits, read_whole},
    event::Reporter,
    guard::Guard,
    lease_view::Scope,
    render,
    running::Running,
};
use crate::{
    request::{Incoming, Problem, describe},
    settings::{Mode, OnDuplicate, OnStoreError, Policy},
    submission::{self, Attempt, Denial, Options, Reason, Reference, Submission},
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
    /// The guards that the request has already passed.
    outer: LeaseView,
    submission: Option<Submission>,
}

impl Admission {
    pub(super) fn new(guard: &Arc<Guard>, rule: usize, parts: Parts, body: Body) -> Self {
        let outer = parts.extensions.get().cloned().unwrap_or_default();
        Self { reporter: Reporter::new(guard, rule, &parts), parts, body, outer, submission: None }
    }

    pub(super) async fn decide<S, B>(mut self, mut inner: S) -> Decision<S::Future, S::Error>
    where
        S: Service<Request<Body>, Response = Response<B>, Future: Send, Error: Send>
            + Send
            + 'static,
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        self.outer.set_held_up(true);
        let attempt = match self.admit().await {
            Ok(attempt) => Some(attempt),
            Err(diversion) => match self.divert(diversion) {
                Some(response) => return Decision::Answer(Ok(response)),
                None => None,
            },
        };
        let failure = match poll_fn(|cx| inner.poll_ready(cx)).await {
            Ok(()) => return self.start(attempt, inner),
            Err(error) => error,
        };
        OptionFuture::from(attempt.map(Attempt::finish)).await;
        Decision::Answer(Err(failure))
    }

    fn start<S, B>(self, attempt: Option<Attempt>, mut inner: S) -> Decision<S::Future, S::Error>
    where
        S: Service<Request<Body>, Response = Response<B>, Future: Send + 'static, Error: Send>,
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let Self { reporter, parts, body, outer, submission } = self;
        outer.set_held_up(false);
        let mut request = Request::from_parts(parts, body);
        // A guard further in must get the same names whether or not this one holds its own.
        let leases = attempt.as_ref().map(Attempt::leases).unwrap_or_default();
        let scope = submission.map(|submission| Scope::new(outer, submission, leases));
        if let Some(scope) = &scope {
            request.extensions_mut().insert(LeaseView(Some(Arc::clone(scope))));
        }
        match attempt.zip(scope) {
            Some((attempt, scope)) => {
                Decision::Run(Running::start(reporter, attempt, scope, inner, request))
            }
            None => Decision::Pass(inner.call(request)),
        }
    }

    async fn admit(&mut self) -> Result<Attempt, Diversion> {
        let submission = match self.describe(None) {
            Err(Problem::NeedsBody) => {
                let body = self.read_body().await?;
                self.describe(Some(&body))
            }
            described => described,
        };
        let submission = submission.map_err(|problem| self.explain_problem(problem))?;
        let submission = *self.submission.insert(submission.inside(self.outer.submissions()));
        self.reporter.reference = Some(Reference(submission.lock));

        let (locker, options) = (&self.reporter.guard.locker, options_of(self.reporter.policy()));
        let started = options.max_wait.map(|_| Instant::now());
        let cancel = started.and_then(|_| self.outer.client_gone().cloned());
        let admitted = submission::admit(locker, &options, &submission, cancel).await;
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

fn options_of(policy: &Policy) -> Options {
    Options {
        ttl: policy.ttl,
        max_wait: policy.may_wait().then_some(policy.max_wait),
        max_waiters: policy.max_waiters,
        survives_outage: policy.on_store_error == OnStoreError::Pass,
        replays: policy.on_duplicate == OnDuplicate::Replay,
        remember: policy.remember,
        retention: policy.retention,
        retry_failed: policy.retry_failed,
    }
}
