//! Parsers for replies. Columns differ between versions, so they are found by header. A reply
//! that is cut off is an error, never a shorter list; one row that makes no sense is set aside.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use super::ProtocolError;
pub use super::stat::stat;
use crate::model::{
    Admin, AdminBits, Agent, DnsName, Health, OddRow, Oddity, Processes, Row, RowId, Snapshot, Stat,
    Weighting, Worker,
};

pub(super) fn garbled(command: &'static str, why: impl AsRef<str>) -> ProtocolError {
    ProtocolError::Garbled { command, why: why.as_ref().chars().take(160).collect() }
}

/// The first line of a reply, without the prefix that `severity-output` adds.
pub fn message(reply: &str) -> &str {
    let line = reply.lines().next().unwrap_or_default();
    line.strip_prefix('[').and_then(|rest| rest.split_once("]: ")).map_or(line, |(_, text)| text)
}

#[derive(Debug, Clone)]
pub struct Info {
    pub worker: Worker,
    pub uptime: Duration,
    pub version: String,
    pub stopping: bool,
    pub logs_received: u64,
    pub process: (u32, u32),
    pub maxconn: Option<u64>,
}

pub fn info(reply: &str) -> Result<Info, ProtocolError> {
    let mut values = [None; 9];
    for (key, value) in reply.lines().filter_map(|line| line.split_once(':')) {
        if let Some(at) = [
            "Pid",
            "Stopping",
            "Version",
            "Uptime_sec",
            "Start_time_sec",
            "CumRecvLogs",
            "Process_num",
            "Nbproc",
            "Maxconn",
        ]
        .iter()
        .position(|name| *name == key)
        {
            values[at] = Some(value.trim());
        }
    }
    let seconds = |text: Option<&str>| Duration::try_from_secs_f64(text?.parse().ok()?).ok();
    let parsed = || {
        let started_us = seconds(values[4]).unwrap_or_default().as_micros().try_into().ok()?;
        Some(Info {
            worker: Worker { pid: values[0]?.parse().ok()?, started_us },
            stopping: values[1]? != "0",
            version: values[2]?.into(),
            uptime: seconds(values[3])?,
            logs_received: values[5].and_then(|it| it.parse().ok()).unwrap_or(0),
            maxconn: values[8].and_then(|it| it.parse().ok()).filter(|limit| *limit > 0),
            process: [6, 7].map(|at| values[at].and_then(|it| it.parse().ok()).unwrap_or(1)).into(),
        })
    };
    parsed().ok_or_else(|| garbled("show info", message(reply)))
}

/// The places of `names` in a header.
pub(super) fn columns<const N: usize>(
    command: &'static str,
    header: &[&str],
    names: [&str; N],
) -> Result<[usize; N], ProtocolError> {
    let mut places = [0; N];
    for (place, name) in places.iter_mut().zip(names) {
        let found = header.iter().position(|column| *column == name);
        *place = found.ok_or_else(|| garbled(command, format!("it has no column {name}")))?;
    }
    Ok(places)
}

/// The lines of `show servers state` that name a row, with the fields under `names`.
fn state_lines<'a, const N: usize>(
    reply: &'a str,
    names: [&str; N],
) -> Result<Vec<(RowId, [&'a str; N])>, ProtocolError> {
    const COMMAND: &str = "show servers state";
    let mut lines = reply.lines().filter(|line| !line.is_empty());
    let header = lines.nth(1).and_then(|line| line.strip_prefix("# "));
    let header: Vec<_> = header.ok_or_else(|| garbled(COMMAND, message(reply)))?.split(' ').collect();
    let ([backend, server], places) =
        (columns(COMMAND, &header, ["be_name", "srv_name"])?, columns(COMMAND, &header, names)?);
    // A line of another length has a space in a name, or is cut off. `show stat` tells which row it is.
    let row = |line: &'a str| {
        let fields =
            Some(line.split(' ').collect::<Vec<_>>()).filter(|fields| fields.len() == header.len())?;
        Some((RowId::new(fields[backend], fields[server]).ok()?, places.map(|at| fields[at])))
    };
    Ok(lines.filter_map(row).collect())
}

/// Each row's own state, from `show servers state` alone.
pub fn own_states(reply: &str) -> Result<BTreeMap<RowId, Admin>, ProtocolError> {
    let own = |(id, [bits]): (RowId, [&str; 1])| Some((id, AdminBits(bits.parse().ok()?).own()));
    Ok(state_lines(reply, ["srv_admin_state"])?.into_iter().filter_map(own).collect())
}

const STATE_COLUMNS: [&str; 10] = [
    "srv_addr",
    "srv_port",
    "srv_op_state",
    "srv_admin_state",
    "srv_uweight",
    "srv_iweight",
    "srv_check_state",
    "srv_agent_state",
    "srv_fqdn",
    "srvrecord",
];

fn with_state(row: Row, fields: [&str; 10]) -> Option<Row> {
    let [ip, port, health, admin, weight, configured_weight, check, agent, host, record] = fields;
    let [host, srv_record] = [host, record].map(|name| (name != "-").then(|| name.to_owned()));
    // In both of these columns 0x02 is "configured" and 0x04 "enabled".
    let (check, agent) = (check.parse::<u32>().ok()? & 0x06, agent.parse::<u32>().ok()? & 0x06);
    // A static backend shows a weight from the state file, and balances by the one in `show stat`. Those two
    // also differ in a slow start, which is over once the server is up.
    let weighting = match row.weighting {
        _ if srv_record.is_some() => Weighting::SrvRecord,
        Weighting::Static if health != "2" && weight.parse() != Ok(row.weight) => Weighting::Requests,
        shown => shown,
    };
    let given: u32 = weight.parse().ok()?;
    Some(Row {
        throttled_weight: Some(row.weight).filter(|effective| health == "1" && *effective < given),
        bits: AdminBits(admin.parse().ok()?),
        weight: if weighting == Weighting::Static { row.weight } else { given },
        weighting,
        name: (host.is_some() || srv_record.is_some()).then(|| DnsName { host, srv_record }.into()),
        configured_weight: configured_weight.parse().ok()?,
        ip: ip.parse().ok(),
        // A port that is an offset from the client's, such as `:-1000`, is shown with its sign or wrapped.
        port: port.parse::<i64>().ok()? as u16,
        health: match health {
            "0" => Health::Down,
            "1" => Health::Starting,
            "2" => Health::Up,
            "3" => Health::Stopping,
            _ => Health::Unknown,
        },
        check: row.check.filter(|_| check & 0x04 != 0),
        check_off: check == 0x02,
        agent: match agent {
            0x06 => Agent::Enabled,
            0x02 => Agent::Disabled,
            _ => Agent::None,
        },
        ..row
    })
}

/// How many rows `show servers state` lists, if it has each just as `snapshot` does.
pub fn rows_as_in(snapshot: &Snapshot, reply: &str) -> Option<usize> {
    let mut same = 0;
    for (id, fields) in state_lines(reply, STATE_COLUMNS).ok()? {
        match snapshot.rows.get(&id) {
            Some(row)
                if fields[4].parse() == Ok(row.weight)
                    && with_state(row.clone(), fields).as_ref() == Some(row) =>
            {
                same += 1
            }
            None if snapshot.odd_rows.iter().any(|odd| odd.is(&id)) => {}
            _ => return None,
        }
    }
    Some(same)
}

/// Joins `show servers state` and `show stat`. A server that is not in both is an odd row.
pub fn snapshot(
    at: Timestamp,
    info: Info,
    admin_level: bool,
    state: &str,
    stat_reply: &str,
) -> Result<Snapshot, ProtocolError> {
    let Stat { rows: mut unjoined, mut odd_rows, backends, frontends, unpublished, .. } = stat(stat_reply)?;
    let mut set_aside = |id: &RowId, why| {
        odd_rows.push(OddRow { backend: id.backend.to_string(), server: id.server.to_string(), why })
    };
    let listed: BTreeSet<_> = unjoined.keys().map(|id| &id.backend).chain(backends.keys()).cloned().collect();
    let mut rows = BTreeMap::new();
    for (id, fields) in state_lines(state, STATE_COLUMNS)? {
        match unjoined.remove(&id).and_then(|row| with_state(row, fields)) {
            Some(row) => drop(rows.insert(id, row)),
            None if rows.contains_key(&id) => {} // a repeated name, which `show stat` has told of
            None if listed.contains(&id.backend) => set_aside(&id, Oddity::Disputed),
            None => set_aside(&id, Oddity::DisabledBackend),
        }
    }
    unjoined.keys().for_each(|id| set_aside(id, Oddity::Disputed));
    let Info { worker, uptime, version, logs_received, process, maxconn, .. } = info;
    Ok(Snapshot {
        at,
        worker,
        uptime,
        version,
        admin_level,
        maxconn,
        rows,
        odd_rows,
        backends,
        frontends,
        unpublished,
        logs_received,
        process,
        tables: None,
        is_partly_old: false,
    })
}

pub fn processes(reply: &str) -> Result<Processes, ProtocolError> {
    let mut found = Processes::default();
    let mut old = false;
    for line in reply.lines() {
        let mut words = line.split_whitespace();
        match (words.next().map(str::parse), words.next()) {
            (Some(Ok(pid)), Some("master")) => {
                found.master = pid;
                found.failed = line.contains("[failed: ") && !line.contains("[failed: 0]");
                found.reloads = words.next().and_then(|count| count.parse().ok()).unwrap_or(0);
            }
            (Some(Ok(pid)), Some("worker")) if old => found.old_workers.push(pid),
            (Some(Ok(pid)), Some("worker")) => found.workers.push(pid),
            _ => old |= line.starts_with("# old workers"),
        }
    }
    if found.master == 0 {
        return Err(garbled("show proc", format!("is this a master socket? {}", message(reply))));
    }
    Ok(found)
}

/// The sessions in `show sess` that are on a server: each one's handle and row.
pub fn sessions(reply: &str) -> impl Iterator<Item = (u64, RowId)> {
    reply.lines().filter_map(|line| {
        let (handle, rest) = line.strip_prefix("0x")?.split_once(':')?;
        let field = |key| rest.split(' ').find_map(|word| word.strip_prefix(key));
        Some((u64::from_str_radix(handle, 16).ok()?, RowId::new(field("be=")?, field("srv=")?).ok()?))
    })
}

/// How many of the sessions in `show sess` are connections to an admin socket. What the master
/// passes on comes through a socket pair.
pub fn admin_connections(reply: &str) -> usize {
    reply.lines().filter(|line| line.contains(" fe=GLOBAL ") && !line.contains("proto=sockpair")).count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{VERSIONS, reply};

    fn read(version: &str, edit_stat: impl Fn(String) -> String) -> Result<Snapshot, ProtocolError> {
        let info = info(&reply(version, "show-info.txt"))?;
        let stat = edit_stat(reply(version, "show-stat.csv"));
        snapshot(Timestamp::UNIX_EPOCH, info, true, &reply(version, "show-servers-state.txt"), &stat)
    }

    #[test]
    fn captured_replies_give_the_right_states() {
        for version in VERSIONS {
            let snapshot = read(version, |stat| stat).unwrap();
            let row = |id: &str| &snapshot.rows[&id.parse().unwrap()];
            assert_eq!(snapshot.rows.len(), 29);
            assert!(snapshot.version.starts_with(version));
            for (id, own, effective, usable) in [
                ("b/up", Admin::Ready, Admin::Ready, true),
                ("b/nocheck", Admin::Ready, Admin::Ready, true),
                ("b/downdrain", Admin::Drain, Admin::Drain, false),
                ("b/w0", Admin::Ready, Admin::Ready, false),
                ("b/dis", Admin::Maint, Admin::Maint, false),
                ("b/disready", Admin::Ready, Admin::Ready, true),
                ("b/tpl1", Admin::Ready, Admin::Ready, false),
                ("t/tm", Admin::Ready, Admin::Maint, false),
                ("t/td", Admin::Ready, Admin::Drain, false),
                ("n/nolb", Admin::Ready, Admin::Ready, false),
            ] {
                let row = row(id);
                assert_eq!(
                    (row.bits.own(), row.bits.effective(), row.usable()),
                    (own, effective, usable),
                    "{version} {id}"
                );
            }
            assert!(row("b/up").looks_passed() && row("b/bk").backup && row("b/nocheck").check.is_none());
            assert_eq!(row("t/tm").tracks, "b/maint".parse().ok());
            assert_eq!(row("b/aok").agent, Agent::Enabled);
        }
    }

    #[test]
    fn captured_master_replies_show_the_old_worker_and_its_session() {
        for version in VERSIONS {
            assert!(info(&reply(version, "show-info-old-worker.txt")).unwrap().stopping);
            let found = processes(&reply(version, "master-show-proc.txt")).unwrap();
            assert_eq!((found.reloads, found.workers.len(), found.old_workers.len()), (1, 1, 1));
            let old = stat(&reply(version, "master-old-show-stat.csv")).unwrap();
            let listing = reply(version, "master-old-show-sess.txt");
            let open: Vec<_> = sessions(&listing).map(|(_, row)| old.rows[&row].sessions).collect();
            assert_eq!(open, [1], "{version}");
        }
    }

    #[test]
    fn a_quoted_comma_keeps_columns_aligned_and_a_blank_line_is_nothing() {
        let edit = |stat: String| {
            stat.replace("Layer4 check passed", "\"passed, at last\"").replace("\nb,down,", "\n\nb,down,")
        };
        assert_eq!(read("2.8.0", edit).unwrap().rows, read("2.8.0", |stat| stat).unwrap().rows);
    }

    #[test]
    fn a_cut_off_reply_is_an_error_and_a_missing_row_is_odd_but_never_an_idle_server() {
        assert!(read("2.8.0", |stat| stat[..stat.len() / 2].into()).is_err());
        assert!(read("2.8.0", |stat| stat.replace("b,up,0,0,0,", "b,up,0,0,,")).is_err());
        for (gone, row, why) in
            [("b,up,", "b/up", Oddity::Disputed), ("n,", "n/nolb", Oddity::DisabledBackend)]
        {
            let without =
                |stat: String| stat.split_inclusive('\n').filter(|line| !line.starts_with(gone)).collect();
            let snapshot = read("2.8.0", without).unwrap();
            let odd: Vec<_> = snapshot.odd_rows.iter().map(|odd| (odd.to_string(), odd.why)).collect();
            assert_eq!((snapshot.rows.len(), odd), (28, vec![(row.into(), why)]));
        }
    }

    #[test]
    fn an_unknown_state_is_not_healthy_and_an_unsafe_name_is_set_aside() {
        let state = reply("2.8.0", "show-servers-state.txt")
            .replace(" up 127.0.0.1 2 ", " up 127.0.0.1 9 ")
            .replace("5 n 1", "5 a;b 1");
        let stat = reply("2.8.0", "show-stat.csv").replace("\nn,", "\na;b,");
        let info = info(&reply("2.8.0", "show-info.txt")).unwrap();
        let snapshot = snapshot(Timestamp::UNIX_EPOCH, info, true, &state, &stat).unwrap();
        assert!(!snapshot.rows[&"b/up".parse().unwrap()].usable());
        assert_eq!(
            snapshot.odd_rows,
            [OddRow { backend: "a;b".into(), server: "nolb".into(), why: Oddity::Name }]
        );
    }

    #[test]
    fn severity_prefixes_are_not_part_of_a_message() {
        assert_eq!(
            [message("[3]: No such server."), message("[err]: No such server.\n")],
            ["No such server."; 2]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn damaged_replies_never_panic_or_invent_rows(at in 0..9000usize, cut in 0..40usize, bytes in prop::collection::vec(any::<u8>(), 0..12)) {
            let damage = |name| {
                let mut text = reply("3.4.0", name).into_bytes();
                let at = at % text.len();
                text.splice(at..(at + cut).min(text.len()), bytes.clone());
                String::from_utf8_lossy(&text).into_owned()
            };
            let _ = (info(&damage("show-info.txt")), processes(&damage("master-show-proc.txt")));
            let whole = info(&reply("3.4.0", "show-info.txt")).unwrap();
            let joined = snapshot(Timestamp::UNIX_EPOCH, whole, true, &damage("show-servers-state.txt"), &damage("show-stat.csv"));
            prop_assert!(joined.map_or(true, |snapshot| snapshot.rows.len() <= 29));
            prop_assert!(sessions(&damage("master-old-show-sess.txt")).count() <= 2);
        }
    }
}
