//! What `pool` prints.

use std::collections::BTreeMap;

use crate::{
    model::{FleetName, NodeName, range, text},
    transport::pool::Terms,
};

pub fn started(terms: &Terms, missed: &BTreeMap<NodeName, String>, invocation: &str) -> String {
    let (all, until) = (terms.nodes.len(), text::utc(terms.until));
    let nodes = match missed.len() {
        0 => text::count(all, "node"),
        some => format!("{} of {all} nodes", all - some),
    };
    let ending = text::clean(&format!("Later commands borrow them; `{invocation} pool --stop` ends it."));
    format!("The pool (pid {}) keeps {nodes} until {until}.\n{}{ending}\n", terms.pid, causes(missed))
}

/// One line for each cause, with its nodes.
pub fn causes(missed: &BTreeMap<NodeName, String>) -> String {
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    missed.iter().for_each(|(node, cause)| by_cause.entry(cause).or_default().push(node));
    let line = |(cause, nodes)| text::clean(&format!("  {}: {cause}", range::fold(nodes))) + "\n";
    by_cause.into_iter().map(line).collect()
}

pub fn stopped(fleet: &FleetName, terms: Option<&Terms>) -> String {
    match terms {
        Some(terms) => format!("The pool for {fleet} (pid {}) has ended.\n", terms.pid),
        None => format!("No pool is running for {fleet}.\n"),
    }
}
