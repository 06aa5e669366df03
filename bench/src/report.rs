//! Interleaved rounds, and their medians.

use std::time::Duration;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

pub fn round_length() -> Duration {
    Duration::from_millis(setting("MILLIS", 1000))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Measures every design once in each round, starting from another each time, after a warm-up.
///
/// Prints each design's median, and the median of the last design's ratio to it within a round.
pub async fn compare<D>(
    title: &str,
    unit: &str,
    designs: &[(&str, D)],
    mut measure: impl AsyncFnMut(&D, Duration) -> f64,
) -> Vec<(String, f64)> {
    let only = std::env::var("ONLY").unwrap_or_default();
    let designs: Vec<_> = designs.iter().filter(|(name, _)| name.contains(&only)).collect();
    let mut samples = vec![Vec::new(); designs.len()];
    for (_, design) in &designs {
        measure(design, round_length() / 5).await;
    }
    for round in 0..setting("ROUNDS", 7) as usize {
        for index in (0..designs.len()).map(|step| (step + round) % designs.len()) {
            samples[index].push(measure(&designs[index].1, round_length()).await);
        }
    }
    let Some((last, _)) = designs.last() else { return Vec::new() };
    println!("\n| {title} | {unit} | {last} ÷ this |\n|---|--:|--:|");
    let row = |((name, _), values): (&&(&str, D), &Vec<f64>)| {
        let ratio =
            median(samples[samples.len() - 1].iter().zip(values).map(|(last, this)| last / this));
        let value = median(values.iter().copied());
        println!(
            "| {name} | {value:.digits$} | {ratio:.3} |",
            digits = if value < 100.0 { 2 } else { 0 }
        );
        (name.to_string(), value)
    };
    designs.iter().zip(&samples).map(row).collect()
}
