//! When a node's trouble began, and whether it is over. Both take the amounts by which the node's
//! observations exceed like ones elsewhere, oldest first.

/// A recovery is looked for in this many of the newest observations.
const RECENT_COUNTS: [usize; 4] = [15, 30, 60, 120];
/// Their mean must be this many standard errors below that of the earlier ones.
const MIN_DROP: f64 = 3.0;
const MIN_EARLIER: usize = 10;

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Returns the position from which the observations are bad. Before it they add up to less than
/// half the mean excess for each.
pub fn onset(excesses: &[f64]) -> usize {
    let half = mean(excesses) / 2.0;
    let mut sum = 0.0;
    let mut lowest = (0, 0.0);
    for (position, excess) in excesses.iter().enumerate() {
        sum += excess - half;
        if sum < lowest.1 {
            lowest = (position + 1, sum);
        }
    }
    lowest.0
}

/// Returns true if the newest observations have lost most of the excess, by more than luck.
pub fn has_recovered(excesses: &[f64]) -> bool {
    RECENT_COUNTS.into_iter().any(|count| {
        if excesses.len() < count + MIN_EARLIER {
            return false;
        }
        let (earlier, recent) = excesses.split_at(excesses.len() - count);
        let before = mean(earlier);
        let squares: Vec<f64> = earlier.iter().map(|excess| (excess - before).powi(2)).collect();
        let error = (mean(&squares) * (1.0 / count as f64 + 1.0 / earlier.len() as f64)).sqrt();
        mean(recent) < before / 3.0 && before - mean(recent) > MIN_DROP * error
    })
}
