//! The guarantees, as checks on a history.

use std::collections::{BTreeMap, HashMap};

#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) lock: String,
    pub(crate) submission: String,
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// What its lease said as the handler ended.
    pub(crate) was_lost: bool,
}

#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) submission: String,
    pub(crate) gist: String,
    /// The run whose answer it got.
    pub(crate) run: Option<String>,
}

pub(crate) struct History {
    pub(crate) runs: HashMap<String, Run>,
    pub(crate) requests: Vec<Request>,
    /// One TTL after the faults and the load had stopped.
    pub(crate) locks_left: Vec<String>,
}

impl History {
    pub(crate) fn violations(&self) -> Vec<String> {
        let mut found: Vec<_> =
            self.locks_left.iter().map(|lock| format!("lock left: {lock}")).collect();
        let mut by_lock = HashMap::<_, Vec<_>>::new();
        self.runs.values().for_each(|run| by_lock.entry(&run.lock).or_default().push(run));
        for (lock, mut runs) in by_lock {
            if lock.starts_with("key/") && runs.len() > 1 {
                found.push(format!("key ran twice: {runs:?}"));
            }
            // A holder that was paused before its first line ran has the earlier lease but the
            // later start, so it is the runs with an intact lease that must not overlap.
            runs.retain(|run| !run.was_lost);
            runs.sort_by_key(|run| run.start);
            let overlaps = runs.windows(2).filter(|pair| pair[1].start < pair[0].end);
            found.extend(overlaps.map(|pair| format!("overlap: {pair:?}")));
        }
        for request in &self.requests {
            let run = request.run.as_ref().map(|id| self.runs.get(id));
            if run.is_some_and(|run| run.is_none_or(|run| run.submission != request.submission)) {
                found.push(format!("wrong answer: {request:?} got that of {run:?}"));
            }
        }
        found
    }

    pub(crate) fn summary(&self) -> String {
        let mut answers = BTreeMap::<_, usize>::new();
        self.requests.iter().for_each(|request| *answers.entry(&request.gist).or_default() += 1);
        let lost = self.runs.values().filter(|run| run.was_lost).count();
        format!(
            "{} requests, {} runs, {lost} leases lost, {answers:?}",
            self.requests.len(),
            self.runs.len()
        )
    }
}
