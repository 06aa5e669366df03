//! The processes that run the app for the random test.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::routing::get;
use submit_guard::RedisOptions;
use tempfile::TempDir;

use crate::{
    app::App,
    journal::{self, Journal, Request},
    support::*,
};

pub(crate) const TTL: Duration = Duration::from_secs(3);

#[tokio::test]
#[ignore = "a child process of the fault tests"]
async fn instance() {
    let [store, journal] = &child_arguments()[..] else { panic!("a store and a journal") };
    let options = match store.split(' ').collect::<Vec<_>>()[..] {
        ["sentinel", ref nodes @ ..] => RedisOptions::sentinel("main", nodes.iter().copied()),
        ["cluster", ref nodes @ ..] => RedisOptions::cluster(nodes.iter().copied()),
        _ => RedisOptions::url(store),
    };
    let journal = Arc::new(Journal::create(Path::new(journal)));
    let app = App::new(options.connect_lazy().unwrap(), journal, TTL, ms(200));
    let router = app.router.clone();
    let idle = async move || assert!(app.drain(ms(30_000)).await);
    let mut tasks = tokio::task::JoinSet::new();
    tell_parent(serve(router.route("/idle", get(idle)), &mut tasks).await);
    tasks.join_all().await;
}

pub(crate) struct Apps {
    pub(crate) addresses: Arc<Mutex<Vec<SocketAddr>>>,
    /// With the number of its journal.
    pub(crate) processes: Vec<(Process, usize)>,
    stores: [String; 3],
    journals: TempDir,
    /// For each journal, when its process was killed.
    deaths: Vec<Duration>,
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
        self.deaths.push(Duration::MAX);
        let journal = self.journal(number);
        let mut process = Process::of_test(
            "random::processes::instance",
            &[&self.stores[index], journal.to_str().unwrap()],
        );
        let address = process.hear().parse().unwrap();
        ((process, number), address)
    }

    pub(crate) fn kill_and_restart(&mut self, index: usize) {
        let (process, number) = &mut self.processes[index];
        process.kill();
        self.deaths[*number] = journal::now();
        let (process, address) = self.launch(index);
        (self.processes[index], self.addresses.lock().unwrap()[index]) = (process, address);
    }

    pub(crate) async fn until_idle(&self) {
        let addresses = self.addresses.lock().unwrap().clone();
        for address in addresses {
            assert_eq!(anonymous("/idle").method("GET").to(address).await.status, 200);
        }
    }

    fn journal(&self, number: usize) -> PathBuf {
        self.journals.path().join(number.to_string())
    }

    /// Every request that reached any process.
    pub(crate) fn requests(&self) -> Vec<Request> {
        let read =
            |(number, death): (usize, &Duration)| journal::read(&self.journal(number), *death);
        self.deaths.iter().enumerate().flat_map(read).collect()
    }
}
