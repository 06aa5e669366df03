//! Every single fault at every point of a double submit, for each policy and each ending.
//!
//! A case is one [`Plot`] with one [`Twist`]. `FAULT_CASE` keeps the cases whose name contains it.

mod plot;
mod stage;
mod twist;

use std::{collections::BTreeMap, sync::Mutex};

use tokio::runtime::Builder;

use self::{
    plot::{Played, Plot},
    stage::Stage,
    twist::Twist,
};

/// Most of a case is spent waiting out its fault, so many run at once, each on its own servers.
const STAGES: usize = 24;

fn play_all(cases: Vec<(Plot, Option<Twist>)>) -> Vec<Played> {
    let (cases, played) = (Mutex::new(cases.into_iter()), Mutex::new(Vec::new()));
    let next = || cases.lock().unwrap().next();
    let play = async || {
        let stage = Stage::start().await;
        while let Some((plot, twist)) = next() {
            let case = plot.play(&stage, twist).await;
            played.lock().unwrap().push(case);
        }
    };
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..STAGES {
            scope.spawn(|| runtime().block_on(play()));
        }
    });
    played.into_inner().unwrap()
}

#[test]
fn no_single_fault_breaks_a_guarantee() {
    // A run with no fault shows which points each plot has. How often a waiter looks varies, so
    // the middle one of three runs is taken.
    let mut played = play_all(Plot::all().flat_map(|plot| [(plot, None); 3]).collect());
    played.sort_by_cached_key(|run| (format!("{:?}", run.plot), run.twisted().len()));
    let wanted = std::env::var("FAULT_CASE").unwrap_or_default();
    let mut cases: Vec<_> = played.iter().skip(1).step_by(3).flat_map(Played::twisted).collect();
    cases.retain(|case| format!("{case:?}").contains(&wanted));
    // Mixes the cases that wait with those that compute.
    fastrand::Rng::with_seed(1).shuffle(&mut cases);
    let total = cases.len();
    // A case that was over before it came to its point is played once more.
    for _ in 0..2 {
        let round = play_all(cases);
        cases = round.iter().filter(|it| !it.was_twisted).map(|it| (it.plot, it.twist)).collect();
        played.extend(round);
    }

    let mut broken = BTreeMap::<_, (usize, _)>::new();
    for case in &played {
        for violation in &case.violations {
            let rule = (violation.split(':').next().unwrap(), format!("{:?}", case.plot.policy));
            broken.entry(rule).or_insert((0, (case, violation))).0 += 1;
        }
    }
    for ((rule, policy), (count, (case, violation))) in &broken {
        println!(
            "{count} × {rule}, {policy}; as in {:?}\n  {violation}\n",
            (case.plot, case.twist)
        );
    }
    println!("{total} cases, of which {} never came to their fault", cases.len());
    assert!(broken.is_empty());
    assert!(cases.len() * 10 <= total, "too many missed their point");
}
