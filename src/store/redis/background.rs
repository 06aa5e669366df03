//! The one thread for all that must go on while the app's runtime is blocked, or after it has
//! ended: renewals, late releases, finding servers, and the subscription.

use std::{future::pending, sync::LazyLock};

use tokio::{
    runtime::{Builder, Handle},
    task::JoinHandle,
};
use tracing::{instrument::WithSubscriber, subscriber::NoSubscriber};

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let start = || -> std::io::Result<Handle> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("submit-guard".into());
        thread.spawn(move || runtime.block_on(pending::<()>()))?;
        Ok(handle)
    };
    start().expect("the operating system starts a thread")
});

/// Logs go to the current subscriber, or if there is none yet, to whichever the app sets up.
pub(super) fn spawn(task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    match tracing::dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
        true => RUNTIME.spawn(task),
        false => RUNTIME.spawn(task.with_current_subscriber()),
    }
}

/// The caller's runtime, unless that is this thread's.
pub(super) fn app_runtime() -> Option<Handle> {
    Handle::try_current().ok().filter(|runtime| runtime.id() != RUNTIME.id())
}
