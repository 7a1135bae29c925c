//! HAProxy's processes, as its master and `ps` show them. The binary may have any name, so it is
//! known by its pid and arguments.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::fmt;

use crate::model::Invalid;
use crate::model::text;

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

impl Processes {
    pub fn has(&self, worker: u32) -> bool {
        self.workers.contains(&worker) || self.old_workers.contains(&worker)
    }

    /// Whether the master has been asked to reload since `before`, and that has failed.
    pub fn has_failed_since(&self, before: &Self) -> bool {
        before.master == self.master && before.reloads < self.reloads && self.failed
    }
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

    fn program(&self) -> Option<&str> {
        self.arguments.split(' ').next()?.rsplit('/').next()
    }

    fn values_of(&self, flag: &str) -> Vec<&str> {
        let words = self.arguments.split(' ');
        words.clone().zip(words.skip(1)).filter(|(word, _)| *word == flag).map(|(_, value)| value).collect()
    }

    /// The processes that it was started to take over from.
    fn told_to_finish(&self) -> impl Iterator<Item = u32> {
        let pids = self.arguments.split(' ').skip_while(|word| *word != "-sf").skip(1);
        pids.map_while(|pid| pid.parse().ok()).filter(|_| self.could_be_haproxy())
    }

    /// Instances that share a config through variables have their own pid files or master sockets.
    fn may_compete_with(&self, other: &Self) -> bool {
        let is_apart = |flag| {
            let (ours, theirs) = (self.values_of(flag), other.values_of(flag));
            !ours.is_empty() && !theirs.is_empty() && ours != theirs
        };
        self.program() == other.program()
            && self.could_be_haproxy()
            && !self.arguments.split(' ').any(|word| word.starts_with("-c"))
            && !is_apart("-p")
            && !is_apart("-S")
    }

    /// Whether it serves the same config, by its arguments.
    fn competes_with(&self, other: &Self) -> bool {
        let configs = self.values_of("-f");
        self.may_compete_with(other)
            && configs == other.values_of("-f")
            && configs.iter().any(|path| path.starts_with('/'))
    }

    /// The arguments without those that a reload adds, before the others or after them.
    fn instance(&self) -> Vec<&str> {
        let mut is_added = false;
        let is_kept = |word: &&str| {
            is_added = if word.starts_with('-') { matches!(*word, "-sf" | "-st" | "-x") } else { is_added };
            !is_added
        };
        self.arguments.split(' ').filter(is_kept).collect()
    }
}

/// Their pids, where those can be told from other instances'.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Strays(Vec<u32>);

impl fmt::Display for Strays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0[..] {
            [] => f.write_str("`ss -xlp` names the listeners on the admin socket"),
            pids => write!(f, "pid {}", text::some_of(pids, 3)),
        }
    }
}

/// A machine's living processes.
#[derive(Debug, Clone)]
pub struct ProcessList {
    all: BTreeMap<u32, Process>,
    /// How many sockets listened at the admin socket's path both before and after the list was made, if that was asked.
    listeners: usize,
}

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
        let inodes = Vec::from_iter(
            listing
                .lines()
                .filter(|line| line.split(' ').next().is_some_and(|it| it.ends_with(':')))
                .filter_map(|line| line.split_whitespace().nth(6)),
        );
        let listeners = inodes.len() - BTreeSet::from_iter(&inodes).len();
        if all.is_empty() { Err(Invalid("it listed no process".into())) } else { Ok(Self { all, listeners }) }
    }

    fn haproxy(&self, pid: u32) -> Option<&Process> {
        self.all.get(&pid).filter(|process| process.could_be_haproxy())
    }

    pub fn runs_haproxy(&self, pid: u32) -> bool {
        self.haproxy(pid).is_some()
    }

    /// One process of each HAProxy that runs under its usual names.
    pub fn instances(&self) -> Vec<u32> {
        let is_haproxy = |process: &Process| {
            let program = process.program().unwrap_or_default();
            process.could_be_haproxy() && (program == "haproxy" || program.starts_with("hapee-lb"))
        };
        let all = self.all.iter().filter(|(_, process)| is_haproxy(process));
        BTreeMap::from_iter(all.map(|(pid, process)| (process.instance(), *pid))).into_values().collect()
    }

    /// The addresses that the process was given for its master socket.
    pub fn master_sockets(&self, pid: u32) -> Vec<&str> {
        let given = self.haproxy(pid).into_iter().flat_map(|it| it.values_of("-S"));
        given.filter_map(|word| word.split(',').next()).collect()
    }

    /// Whether a HAProxy was started with this master socket. /var/run is another name for /run.
    pub fn has_master_on(&self, socket: &str) -> bool {
        let names_it = |word: &str| {
            let address = word.split(',').next().unwrap_or(word);
            address.ends_with(socket) || (address.starts_with('/') && socket.ends_with(address))
        };
        self.all
            .values()
            .filter(|process| process.could_be_haproxy())
            .flat_map(|it| it.values_of("-S"))
            .any(names_it)
    }

    /// Whether a HAProxy has been started to take over from the worker. Before 3.1 that is its master;
    /// a later master has the same arguments after a reload that has failed, and does not count.
    pub fn is_being_replaced(&self, worker: u32, release: (u32, u32)) -> bool {
        let master = self.all.get(&worker).map(|it| it.parent).filter(|_| release >= (3, 1));
        self.all
            .iter()
            .filter(|(pid, _)| Some(**pid) != master)
            .flat_map(|(_, it)| it.told_to_finish())
            .any(|pid| pid == worker)
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.all.values().any(|process| process.arguments.contains(word))
    }

    /// The master of this worker, if it has one, and the workers before it. `None` if the worker is
    /// not listed, as when it runs in a container.
    pub fn relatives(&self, worker: u32) -> Option<(Option<u32>, Vec<u32>)> {
        let current = self.haproxy(worker)?;
        let master = Some(current.parent)
            .filter(|pid| self.haproxy(*pid).is_some_and(|it| it.program() == current.program()));
        let earlier = |process: &Process| match master {
            Some(master) => {
                process.parent == master
                    && process.could_be_haproxy()
                    && process.program() == current.program()
            }
            None => process.instance() == current.instance(),
        };
        Some((
            master,
            self.all.iter().filter(|(pid, it)| **pid != worker && earlier(it)).map(|(pid, _)| *pid).collect(),
        ))
    }

    /// Other HAProxies that have the worker's config or socket. They may share its ports, and no socket tells of them.
    pub fn strays(&self, worker: u32) -> Option<Strays> {
        let (Some(current), Some((master, old))) = (self.haproxy(worker), self.relatives(worker)) else {
            return None;
        };
        let successors = self
            .all
            .iter()
            .filter(|(_, it)| it.told_to_finish().any(|pid| pid == worker))
            .map(|(pid, _)| *pid);
        let mut known = BTreeSet::from_iter(current.told_to_finish().chain(successors).chain([worker]));
        known.extend(old.iter().filter(|_| master.is_some()));
        known.extend(old.iter().flat_map(|pid| self.all[pid].told_to_finish()));
        known.retain(|pid| self.runs_haproxy(*pid));
        // Each of those may listen on the admin socket. One more listener is a stray, whatever it calls its config.
        let is_sure = self.listeners > known.len();
        known.extend(
            self.all
                .values()
                .flat_map(Process::told_to_finish)
                .chain(master)
                .chain(old.into_iter().filter(|_| !is_sure)),
        );
        let others = self.all.iter().filter(|(pid, it)| !known.contains(pid) && !known.contains(&it.parent));
        let found = |is_one: fn(&Process, &Process) -> bool| {
            Vec::from_iter(others.clone().filter(|(_, it)| is_one(it, current)).map(|(pid, _)| *pid))
        };
        match (found(Process::competes_with), found(Process::may_compete_with)) {
            (pids, _) if !pids.is_empty() => Some(Strays(pids)),
            (_, suspects) => (is_sure && !suspects.is_empty())
                .then(|| Strays(if suspects.len() == 1 { suspects } else { Vec::new() })),
        }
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
        assert_eq!([12, 21].map(|worker| list.strays(worker)), [None, None]);
    }

    #[test]
    fn a_reload_makes_no_second_instance_and_hides_none() {
        let one = "7 1 S haproxy -Ws -f /a.cfg\n9 7 S haproxy -sf 8 6 -x sockpair@3 -Ws -f /a.cfg\n";
        let other = "20 1 S haproxy -sf 19 -Ws -f /b.cfg\n21 1 S haproxy -Ws -f /b.cfg -sf 20\n";
        let count = |listing: &str| ProcessList::parse(listing).unwrap().instances().len();
        assert_eq!([count(one), count(other), count(&format!("{one}{other}"))], [1, 1, 2]);
    }

    #[test]
    fn a_second_haproxy_is_one_with_the_same_config_that_has_not_been_told_to_finish() {
        let ours = "7 1 S /sbin/haproxy -Ws -f /a.cfg -p /a.pid
8 7 S /sbin/haproxy -Ws -f /a.cfg -p /a.pid
";
        for (others, strays) in [
            (
                "17 1 S haproxy -Ws -f /a.cfg -p /a.pid
18 17 S haproxy -Ws -f /a.cfg -p /a.pid",
                &[17, 18][..],
            ),
            ("17 1 S haproxy -D -f /a.cfg", &[17]),
            (
                "17 1 S haproxy -c -f /a.cfg
18 1 S tail -f /a.cfg
19 1 S haproxy -f /b.cfg",
                &[],
            ),
            ("17 1 S haproxy -Ws -f /a.cfg -p /b.pid", &[]),
            (
                "5 1 S haproxy -W -f /a.cfg
6 5 S haproxy -W -f /a.cfg
9 7 S haproxy -W -f /a.cfg -sf 5",
                &[],
            ),
        ] {
            assert_eq!(
                ProcessList::parse(&format!("{ours}{others}"))
                    .unwrap()
                    .strays(8)
                    .map_or(Vec::new(), |it| it.0),
                strays,
                "{others}"
            );
        }
    }

    #[test]
    fn a_listener_that_no_reload_explains_is_a_second_haproxy() {
        let [one, two] =
            [71, 72].map(|inode| format!("00: 00000002 00000000 00010000 0001 01 {inode} /a.sock.5.tmp\n"));
        let both = format!("{one}{two}");
        for (processes, after, strays) in [
            ("8 1 S haproxy -f /a.cfg\n9 1 S haproxy -f a.cfg\n", &both, &[9][..]),
            ("8 1 S haproxy -f /a.cfg\n9 1 S haproxy -f a.cfg\n", &one, &[]),
            ("8 1 S haproxy -f /a.cfg\n9 1 S haproxy -f /a.cfg\n", &both, &[9]),
            ("8 1 S haproxy -f /a.cfg -sf 7\n7 1 S haproxy -f /a.cfg\n9 1 S haproxy -f /b.cfg\n", &both, &[]),
            ("8 1 S haproxy -f /a.cfg\n9 1 S haproxy -f /a.cfg -sf 8\n", &both, &[]),
        ] {
            assert_eq!(
                ProcessList::parse(&format!("{both}{processes}{after}"))
                    .unwrap()
                    .strays(8)
                    .map_or(Vec::new(), |it| it.0),
                strays,
                "{processes}"
            );
        }
    }

    #[test]
    fn a_master_is_known_by_its_socket_and_a_relay_to_that_is_no_master() {
        let list = "7 1 Ss haproxy -Ws -f a.cfg -S /var/run/a.sock,mode,600\n8 1 S nc -N -U /run/b.sock\n";
        let list = ProcessList::parse(list).unwrap();
        assert_eq!(["/run/a.sock", "/run/b.sock"].map(|socket| list.has_master_on(socket)), [true, false]);
    }
}
