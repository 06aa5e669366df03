//! The app under test, and the processes that run it.

use std::{
    collections::HashMap,
    fs::File,
    io::Write,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use axum::{Router, extract::State, http::HeaderMap, routing::get};
use submit_guard::{LeaseView, SubmitGuardLayer};
use tempfile::TempDir;

use crate::{checker::Run, support::*};

pub(crate) const TTL: Duration = Duration::from_secs(3);

const GUARD: &str = r#"
    [guard]
    identity = "cookie:session"
    ttl = "3s"
    max_wait = "200ms"
    idempotency_key = "optional"

    [[route]]
    path = "/queue/{item}"
    idempotency_key = "off"
    lock_by = "path"
    on_duplicate = "queue"

    [[route]]
    path = "/replay"
    on_duplicate = "replay"
"#;

fn micros_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64
}

/// Each line is one unbuffered write, so the journal survives a kill.
async fn handle(State(journal): State<Arc<File>>, lease: LeaseView, headers: HeaderMap) -> String {
    let header = |name| headers[name].to_str().unwrap();
    let write = |line: String| (&*journal).write_all(line.as_bytes()).unwrap();
    let id = header("x-request");
    write(format!("start {id} {} {} {}\n", micros_now(), header("x-lock"), header("x-submission")));
    pause(header("x-sleep").parse().unwrap()).await;
    write(format!("end {id} {} {}\n", micros_now(), lease.is_lost()));
    id.to_owned()
}

#[tokio::test]
#[ignore = "a child process of the fault tests"]
async fn instance() {
    let [store, journal] = &child_arguments()[..] else { panic!("a store and a journal") };
    let config = format!("store = {{ lazy = true, {store} }}\n{GUARD}").parse().unwrap();
    let guard = SubmitGuardLayer::from_config(config).await.unwrap();
    let draining = guard.clone();
    let app = Router::new()
        .route("/idle", get(async move || draining.shutdown(ms(30_000)).await.unwrap()))
        .fallback(handle)
        .layer(guard)
        .with_state(Arc::new(File::create(journal).unwrap()));
    let mut tasks = tokio::task::JoinSet::new();
    tell_parent(serve(app, &mut tasks).await);
    tasks.join_all().await;
}

pub(crate) struct Apps {
    pub(crate) addresses: Arc<Mutex<Vec<SocketAddr>>>,
    /// With the number of its journal.
    pub(crate) processes: Vec<(Process, usize)>,
    stores: [String; 3],
    journals: TempDir,
    /// For each journal, when its process was killed.
    deaths: Vec<u64>,
}

impl Apps {
    pub(crate) fn start(stores: [String; 3]) -> Self {
        let (addresses, processes, deaths) = Default::default();
        let mut apps =
            Self { addresses, processes, stores, journals: TempDir::new().unwrap(), deaths };
        for index in 0..3 {
            let (process, address) = apps.launch(index);
            apps.processes.push(process);
            apps.addresses.lock().unwrap().push(address);
        }
        apps
    }

    fn launch(&mut self, index: usize) -> ((Process, usize), SocketAddr) {
        let number = self.deaths.len();
        self.deaths.push(u64::MAX);
        let journal = self.journals.path().join(number.to_string());
        let mut process =
            Process::of_test("app::instance", &[&self.stores[index], journal.to_str().unwrap()]);
        let address = process.hear().parse().unwrap();
        ((process, number), address)
    }

    pub(crate) fn kill_and_restart(&mut self, index: usize) {
        let (process, number) = &mut self.processes[index];
        process.kill();
        self.deaths[*number] = micros_now();
        let (process, address) = self.launch(index);
        (self.processes[index], self.addresses.lock().unwrap()[index]) = (process, address);
    }

    pub(crate) async fn until_idle(&self) {
        let addresses = self.addresses.lock().unwrap().clone();
        for address in addresses {
            assert_eq!(anonymous("/idle").method("GET").to(address).await.status, 200);
        }
    }

    /// Every run of the handler, by its request's id.
    pub(crate) fn runs(&self) -> HashMap<String, Run> {
        let mut runs = HashMap::new();
        for (number, death) in self.deaths.iter().enumerate() {
            for line in std::fs::read_to_string(self.journals.path().join(number.to_string()))
                .unwrap()
                .lines()
            {
                match line.split(' ').collect::<Vec<_>>()[..] {
                    ["start", id, time, lock, submission] => {
                        let (lock, submission) = (lock.into(), submission.into());
                        let run = Run {
                            lock,
                            submission,
                            start: time.parse().unwrap(),
                            end: *death,
                            was_lost: false,
                        };
                        assert!(
                            runs.insert(id.to_owned(), run).is_none(),
                            "request {id} ran twice"
                        );
                    }
                    ["end", id, time, was_lost] => {
                        let run = runs.get_mut(id).unwrap();
                        (run.end, run.was_lost) = (time.parse().unwrap(), was_lost == "true");
                    }
                    _ => panic!("unreadable journal line {line:?}"),
                }
            }
        }
        runs
    }
}
