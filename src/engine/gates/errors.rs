//! Whether errors have risen by more than chance explains.

use crate::model::{Answers, Gates, Load};

/// Log-likelihood ratios. Chance gives the first about once in a million looks, and the second once in 10,000. A roll has hundreds.
const SURE: f64 = 11.5;
const LIKELY: f64 = 7.0;
/// A history with no error counts as at least this long, so that a new worker has one.
pub const SHORTEST_HISTORY: u64 = 100;

/// How badly one share of errors explains both samples: half the G statistic.
fn surprise(a: Answers, b: Answers) -> f64 {
    let fit = |it: Answers| {
        let part = |count: u64| {
            if count == 0 { 0.0 } else { count as f64 * (count as f64 / it.responses as f64).ln() }
        };
        part(it.errors.min(it.responses)) + part(it.responses.saturating_sub(it.errors))
    };
    fit(a) + fit(b) - fit(a + b)
}

/// What was usual before a step, over the nodes: the moments before it where they differ from the workers' whole lives.
pub fn usual(before: impl Iterator<Item = Load> + Clone, limits: &Gates) -> Answers {
    let (ever, lately): (Answers, Answers) =
        (before.clone().map(Load::answers).sum(), before.filter_map(|load| load.lately).sum());
    let is_worse = lately.errors >= limits.min_errors
        && lately.error_share() > ever.error_share() + limits.max_error_rise;
    let is_better = lately.error_share() < ever.error_share() && surprise(lately, ever) >= LIKELY;
    if is_worse || is_better { lately } else { ever }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rise {
    None,
    /// Too few errors to mean anything.
    Slight,
    /// More requests would tell.
    Possible,
    /// Enough to fail by, if no more requests come.
    Likely,
    Sure,
}

pub fn rise(window: Answers, mut usual: Answers, limits: &Gates) -> Rise {
    usual.responses = usual.responses.max(if usual.errors == 0 { SHORTEST_HISTORY } else { 0 });
    let (surprise, is_enough) = (surprise(window, usual), window.errors >= limits.min_errors);
    match () {
        () if window.error_share() <= usual.error_share() + limits.max_error_rise => Rise::None,
        () if is_enough && surprise >= SURE => Rise::Sure,
        () if surprise >= LIKELY
            && (is_enough || (window.errors > 1 && window.errors == window.responses)) =>
        {
            Rise::Likely
        }
        () if is_enough || window.errors * 4 > window.responses => Rise::Possible,
        () => Rise::Slight,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(errors: u64, responses: u64) -> Answers {
        Answers { responses, errors }
    }

    #[test]
    fn a_rise_has_to_be_beyond_chance() {
        for (window, usual, expected) in [
            (of(3, 3), of(0, 0), Rise::Sure),
            (of(3, 3), of(100, 10_000), Rise::Sure),
            (of(2, 2), of(0, 50), Rise::Likely),
            (of(3, 20), of(100, 10_000), Rise::Possible),
            (of(1, 1), of(100, 10_000), Rise::Possible),
            (of(88, 200), of(74, 200), Rise::Possible),
            (of(1, 10), of(100, 10_000), Rise::Slight),
            (of(58, 200), of(74, 200), Rise::None),
        ] {
            assert_eq!(rise(window, usual, &Gates::default()), expected, "{window:?} against {usual:?}");
        }
    }

    #[test]
    fn the_moments_before_a_step_count_over_an_old_history_where_they_differ() {
        let load = |ever: Answers, lately| Load {
            responses: ever.responses,
            errors: ever.errors,
            queue: 0,
            lately: Some(lately),
        };
        for (ever, lately, expected) in [
            (of(200, 100_000), of(74, 200), of(74, 200)),
            (of(20_000, 100_000), of(0, 200), of(0, 200)),
            (of(1000, 100_000), of(1, 2), of(1000, 100_000)),
        ] {
            assert_eq!(usual([load(ever, lately)].into_iter(), &Gates::default()), expected);
        }
    }
}
