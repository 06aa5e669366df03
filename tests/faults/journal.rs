//! What an app writes down as it works, and the history that is read from it.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Write,
    path::Path,
    time::{Duration, SystemTime},
};

use crate::app::Order;

/// The time by the clock that all processes of a test share.
pub(crate) fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

#[derive(serde::Serialize, serde::Deserialize)]
enum Entry {
    Arrived(Order),
    Started { fence: Option<u64> },
    Ended { was_lost: bool },
    Answered { gist: String, run: Option<u64>, is_unsettled: bool },
    Left,
}

pub(crate) struct Journal(File);

impl Journal {
    pub(crate) fn create(path: &Path) -> Self {
        Self(File::create(path).unwrap())
    }

    /// Each line is one unbuffered write, so the journal survives a kill.
    fn write(&self, id: u64, entry: Entry) {
        let line = serde_json::to_string(&(id, now(), entry)).unwrap() + "\n";
        (&self.0).write_all(line.as_bytes()).unwrap();
    }

    pub(crate) fn arrive(&self, order: Order) -> Visit<'_> {
        let id = order.id;
        self.write(id, Entry::Arrived(order));
        Visit { journal: self, id, last: Entry::Left }
    }

    /// The run ends when the result is dropped.
    pub(crate) fn start(
        &self,
        id: u64,
        fence: Option<u64>,
        is_lost: impl Fn() -> bool,
    ) -> impl Sized {
        struct Running<'a, F: Fn() -> bool>(&'a Journal, u64, F);
        impl<F: Fn() -> bool> Drop for Running<'_, F> {
            fn drop(&mut self) {
                self.0.write(self.1, Entry::Ended { was_lost: self.2() });
            }
        }
        self.write(id, Entry::Started { fence });
        Running(self, id, is_lost)
    }
}

/// A request that has yet to be answered. Dropped so, its client has left.
pub(crate) struct Visit<'a> {
    journal: &'a Journal,
    id: u64,
    last: Entry,
}

impl Visit<'_> {
    pub(crate) fn answer(mut self, gist: &str, run: Option<u64>, is_unsettled: bool) {
        self.last = Entry::Answered { gist: gist.into(), run, is_unsettled };
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.journal.write(self.id, std::mem::replace(&mut self.last, Entry::Left));
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) order: Order,
    pub(crate) arrived: Duration,
    pub(crate) run: Option<Run>,
    /// When it was answered, its client left, or its process was killed.
    pub(crate) over: Duration,
    /// A refusal's code, `ran`, `replayed`, `left` or `killed`.
    pub(crate) gist: String,
    /// The request whose run gave the answer.
    pub(crate) answer_of: Option<u64>,
    /// Its release failed, or found the lease lost.
    pub(crate) is_unsettled: bool,
    /// When its process was killed, or never.
    pub(crate) death: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) start: Duration,
    pub(crate) end: Duration,
    pub(crate) fence: Option<u64>,
    /// What its lease said as the handler ended.
    pub(crate) was_lost: bool,
}

/// The requests in the journal of a process that was killed at `death`.
pub(crate) fn read(path: &Path, death: Duration) -> Vec<Request> {
    let mut requests = BTreeMap::new();
    let text = std::fs::read_to_string(path).unwrap();
    for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
        let (id, time, entry): (u64, Duration, Entry) = serde_json::from_str(line).unwrap();
        if let Entry::Arrived(order) = entry {
            let (run, answer_of, is_unsettled, gist) = (None, None, false, "killed".into());
            let request = Request {
                order,
                arrived: time,
                run,
                over: death,
                gist,
                answer_of,
                is_unsettled,
                death,
            };
            requests.insert(id, request);
            continue;
        }
        let request = requests.get_mut(&id).unwrap();
        match entry {
            Entry::Arrived(_) => unreachable!(),
            Entry::Started { fence } => {
                let run = Run { start: time, end: death, fence, was_lost: false };
                assert!(request.run.replace(run).is_none(), "request {id} ran twice");
            }
            Entry::Ended { was_lost } => {
                request.run = request.run.map(|run| Run { end: time, was_lost, ..run });
            }
            Entry::Answered { gist, run, is_unsettled } => {
                (request.over, request.gist) = (time, gist);
                (request.answer_of, request.is_unsettled) = (run, is_unsettled);
            }
            Entry::Left => (request.over, request.gist) = (time, "left".into()),
        }
    }
    requests.into_values().collect()
}
