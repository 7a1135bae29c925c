//! HAProxy's processes, as its master and `ps` show them. The binary may have any name, so it is
//! known by its pid and arguments.

use std::collections::BTreeMap;

use crate::model::Invalid;

/// What the master says of its workers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Processes {
    pub master: u32,
    pub reloads: u32,
    /// The last reload failed.
    pub failed: bool,
    pub workers: Vec<u32>,
    pub old_workers: Vec<u32>,
}

#[derive(Debug, Clone)]
struct Process {
    parent: u32,
    arguments: String,
}

impl Process {
    /// HAProxy never runs without a config, which tells it from a stranger that has the same pid.
    fn could_be_haproxy(&self) -> bool {
        self.arguments.split(' ').any(|word| word == "-f" || word == "--")
    }

    /// The arguments without those that a reload adds.
    fn instance(&self) -> Vec<&str> {
        self.arguments.split(' ').take_while(|word| !matches!(*word, "-sf" | "-st" | "-x")).collect()
    }
}

/// A machine's living processes.
#[derive(Debug, Clone)]
pub struct ProcessList(BTreeMap<u32, Process>);

impl ProcessList {
    /// Reads lines of `PID PPID STATE ARGUMENTS`. A `ps` that works lists at least itself.
    pub fn parse(listing: &str) -> Result<Self, Invalid> {
        let process = |line: &str| {
            let mut words = line.split_whitespace();
            let (pid, parent) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            let alive = !words.next()?.starts_with('Z');
            alive.then(|| (pid, Process { parent, arguments: words.collect::<Vec<_>>().join(" ") }))
        };
        let all: BTreeMap<_, _> = listing.lines().filter_map(process).collect();
        if all.is_empty() { Err(Invalid("it listed no process".into())) } else { Ok(Self(all)) }
    }

    fn haproxy(&self, pid: u32) -> Option<&Process> {
        self.0.get(&pid).filter(|process| process.could_be_haproxy())
    }

    pub fn runs_haproxy(&self, pid: u32) -> bool {
        self.haproxy(pid).is_some()
    }

    /// Whether a HAProxy was started with this master socket. /var/run is another name for /run.
    pub fn has_master_on(&self, socket: &str) -> bool {
        let names_it = |word: &str| {
            let address = word.split(',').next().unwrap_or(word);
            address.ends_with(socket) || (address.starts_with('/') && socket.ends_with(address))
        };
        self.0.values().filter(|process| process.could_be_haproxy()).any(|process| {
            let words = process.arguments.split(' ');
            words.clone().zip(words.skip(1)).any(|(flag, value)| flag == "-S" && names_it(value))
        })
    }

    /// Whether a HAProxy has been started to take over from the worker. Before 3.1 that is its master;
    /// a later master has the same arguments after a reload that has failed, and does not count.
    pub fn is_being_replaced(&self, worker: u32, release: (u32, u32)) -> bool {
        let master = self.0.get(&worker).map(|it| it.parent).filter(|_| release >= (3, 1));
        self.0.iter().filter(|(pid, process)| process.could_be_haproxy() && Some(**pid) != master).any(
            |(_, process)| {
                let told_to_finish = process.arguments.split(' ').skip_while(|word| *word != "-sf").skip(1);
                told_to_finish.map_while(|pid| pid.parse::<u32>().ok()).any(|pid| pid == worker)
            },
        )
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.0.values().any(|process| process.arguments.contains(word))
    }

    /// The master of this worker, if it has one, and the workers before it. `None` if the worker is
    /// not listed, as when it runs in a container.
    pub fn relatives(&self, worker: u32) -> Option<(Option<u32>, Vec<u32>)> {
        let current = self.haproxy(worker)?;
        let program =
            |process: &Process| process.arguments.split(' ').next()?.rsplit('/').next().map(String::from);
        let master = Some(current.parent)
            .filter(|pid| self.haproxy(*pid).is_some_and(|it| program(it) == program(current)));
        let earlier = |process: &Process| match master {
            Some(master) => {
                process.parent == master && process.could_be_haproxy() && program(process) == program(current)
            }
            None => process.instance() == current.instance(),
        };
        Some((
            master,
            self.0.iter().filter(|(pid, it)| **pid != worker && earlier(it)).map(|(pid, _)| *pid).collect(),
        ))
    }

    /// The workers of another master that has the same config. They may share the worker's ports, and no socket tells of them.
    pub fn strays(&self, worker: u32) -> usize {
        let (Some(current), Some((Some(master), _))) = (self.haproxy(worker), self.relatives(worker)) else {
            return 0;
        };
        let same = |it: &Process| it.could_be_haproxy() && it.instance() == current.instance();
        let is_stray = |it: &&Process| {
            same(it) && ![master, worker].contains(&it.parent) && self.0.get(&it.parent).is_some_and(same)
        };
        self.0.values().filter(is_stray).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workers_relatives_are_found_whatever_the_binary_is_called() {
        let list = ProcessList::parse(
            "1 0 Ss init\n8 2 I [kworker]\n\
             10 1 Ss /opt/hapee-lb -sf 11 -x sockpair@5 -Ws -f a.cfg\n11 10 Sl /opt/hapee-lb -Ws -f a.cfg\n\
             12 10 Sl /opt/hapee-lb -sf 11 -x sockpair@5 -Ws -f a.cfg\n13 10 Z [hapee-lb] <defunct>\n\
             20 1 Ss haproxy -D -f b.cfg\n21 1 Ss haproxy -D -f b.cfg -sf 20\n30 1 Ss haproxy -D -f c.cfg\n",
        )
        .unwrap();
        let expected = [Some((Some(10), vec![11])), Some((None, vec![20])), Some((None, vec![])), None, None];
        assert_eq!([12, 21, 30, 8, 13].map(|worker| list.relatives(worker)), expected);
        assert!(ProcessList::parse("ps: bad option\n").is_err());
        let twice = "7 1 S haproxy -W -f a.cfg\n8 7 S haproxy -W -f a.cfg\n17 1 S haproxy -W -f a.cfg\n18 17 S haproxy -W -f a.cfg\n";
        assert_eq!((list.strays(12), ProcessList::parse(twice).unwrap().strays(18)), (0, 1));
    }

    #[test]
    fn a_master_is_known_by_its_socket_and_a_relay_to_that_is_no_master() {
        let list = "7 1 Ss haproxy -Ws -f a.cfg -S /var/run/a.sock,mode,600\n8 1 S nc -N -U /run/b.sock\n";
        let list = ProcessList::parse(list).unwrap();
        assert_eq!(["/run/a.sock", "/run/b.sock"].map(|socket| list.has_master_on(socket)), [true, false]);
    }
}
