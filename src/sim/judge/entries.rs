//! What is promised of the map and the ACL.

use std::time::Duration;

use super::{
    Judge, Judged,
    account::{Account, Ask},
};
use crate::sim::{
    command::{Entry, flag},
    fleet::Machine,
    haproxy::{Lines, TABLE_FILES, lines_of},
    trace::Pid,
};

type Line = (String, String);

fn answer<'a>(lines: &'a [Line], key: &str) -> Option<&'a String> {
    lines.iter().find(|line| line.0 == key).map(|line| &line.1)
}

fn as_configured() -> Lines {
    TABLE_FILES.map(|(_, text)| lines_of(text))
}

/// The entries that the asks name, each with the last that does.
fn deciding<'a>(asks: impl Iterator<Item = &'a Ask>) -> impl Iterator<Item = (&'a Ask, Entry)> {
    let all = asks.filter_map(|ask| flag!(ask.command, Entry).map(|it| ((it.table, it.key), (ask, it))));
    std::collections::BTreeMap::from_iter(all).into_values()
}

impl Judge {
    /// Whether a worker of the node has had such lines at some moment `since`.
    fn has_had(&self, machine: &Machine, since: Duration, holds: impl Fn(&Lines) -> bool) -> bool {
        let all = &self.nodes[&machine.spec.id].tables;
        all[all.iter().rposition(|(at, _)| *at < since).unwrap_or(0)..].iter().any(|(_, lines)| holds(lines))
    }

    /// After each write, a request gets what a step has asked for, or what the config has.
    pub(super) fn wrote_a_table(
        &self,
        pid: Pid,
        machine: &Machine,
        table: usize,
        [before, after]: [&[Line]; 2],
    ) -> Judged {
        let node = machine.spec.id;
        for key in before.iter().chain(after).map(|line| &line.0) {
            let is = answer(after, key);
            let asks = self.asks_of(pid).filter(|ask| ask.command.selects_node(&machine.spec));
            let asked = asks.filter_map(|ask| flag!(ask.command, Entry));
            let mut asked = asked.filter(|it| it.table == table && it.key() == *key);
            let is_back = is == answer(&as_configured()[table], key) || self.has_been_released();
            let is_allowed =
                is == answer(before, key) || asked.any(|it| is_back || it.value().as_ref() == is);
            require!(self, OnlyTheSelection, is_allowed, "{pid} made {key} {is:?} on {node}");
        }
        Ok(())
    }

    fn has_been_released(&self) -> bool {
        self.accounts.values().any(|account| !account.released.is_empty())
    }

    pub(super) fn has_its_entries(
        &self,
        pid: Pid,
        account: &Account,
        is_judged: impl Fn(&&Ask) -> bool,
        machine: &Machine,
        since: Duration,
    ) -> Judged {
        let (node, asks) = (machine.spec.id, account.live().iter().filter(|ask| ask.reaches(&machine.spec)));
        for (_, entry) in deciding(asks).filter(|(ask, _)| is_judged(ask)) {
            let is_as_asked = |lines: &[Line]| answer(lines, &entry.key()) == entry.value().as_ref();
            let has = self.has_had(machine, since, |lines| is_as_asked(&lines[entry.table]));
            require!(self, DoneIsDone, has, "{pid} exited 0 without {entry:?} on {node}");
            if machine.spec.has(crate::sim::scenario::NodeTrait::PinsMaps)
                && account.turned.is_some_and(|it| it.0 == pid)
            {
                let is_pinned = is_as_asked(&lines_of(&machine.table_files[entry.table]));
                let is_the_latest = self.accounts[&self.run(pid).command.change].turned == account.turned;
                require!(
                    self,
                    DoneIsDone,
                    is_pinned || !is_the_latest,
                    "{pid} exited 0 with {entry:?} not pinned on {node}"
                );
            }
        }
        Ok(())
    }

    /// Once every change is restored: the same lines, in the map in the same order, and the same bytes in the files.
    pub(super) fn tables_are_back(&self, machine: &Machine) -> Judged {
        let (node, lines) = (machine.spec.id, machine.daemon.as_ref().map(|it| it.current.lines()));
        // An ACL matches if any of its lines does.
        let are_back = lines.clone().is_none_or(|[map, mut acl]| {
            acl.sort();
            [map, acl] == as_configured()
        });
        require!(self, BackAtBaseline, are_back, "every change is restored, and {node} has {lines:?}");
        let files = &machine.table_files;
        require!(self, NoPinLeft, *files == TABLE_FILES.map(|it| it.1), "{node} is left with {files:?}");
        Ok(())
    }
}
