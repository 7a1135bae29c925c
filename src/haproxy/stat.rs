//! The parser for `show stat`: every frontend, backend and server, with its counters.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{Cursor, SeekFrom},
    sync::Arc,
    time::Duration,
};

use super::{
    ProtocolError,
    parse::{columns, garbled, message},
};
use crate::model::{
    AdminBits, Agent, AgentWord, Answers, Check, Frontend, Health, Load, OddRow, Oddity, ProxyName, Row,
    RowId, Stat, Weighting,
};

pub fn stat(reply: &str) -> Result<Stat, ProtocolError> {
    thread_local! {
        /// Making a reader takes longer than reading a small node with it.
        static READER: RefCell<Csv> = csv::ReaderBuilder::new().flexible(true).has_headers(false).from_reader(Cursor::default()).into();
    }
    READER.with_borrow_mut(|reader| stat_with(reader, reply))
}

type Csv = csv::Reader<Cursor<String>>;

fn stat_with(reader: &mut Csv, reply: &str) -> Result<Stat, ProtocolError> {
    const COMMAND: &str = "show stat";
    let body = reply.strip_prefix("# ").ok_or_else(|| garbled(COMMAND, message(reply)))?;
    let (header, body) = body.split_once('\n').unwrap_or((body, ""));
    let header = Vec::from_iter(header.trim_end().split(','));
    let [proxy, name, kind, status, qcur, scur, stot, rate, bck, tracked, lastsess] = columns(
        COMMAND,
        &header,
        ["pxname", "svname", "type", "status", "qcur", "scur", "stot", "rate", "bck", "tracked", "lastsess"],
    )?;
    let [last_check, score, rise, fall] =
        columns(COMMAND, &header, ["check_status", "check_health", "check_rise", "check_fall"])?;
    let responses = columns(
        COMMAND,
        &header,
        ["hrsp_1xx", "hrsp_2xx", "hrsp_3xx", "hrsp_4xx", "hrsp_5xx", "hrsp_other"],
    )?;

    let optional = |name: &str| header.iter().position(|column| *column == name);
    let (last_agent, failures) = (optional("agent_status"), ["econ", "eresp"].map(optional));
    let (redispatched, [denied_requests, denials @ ..]) =
        (optional("wredis"), ["dreq", "dcon", "dses"].map(optional));
    let [algorithm, last_change, effective, given] = ["algo", "lastchg", "weight", "uweight"].map(optional);

    let (bytes, retried) = (optional("bin").zip(optional("bout")), optional("wretr"));
    let (maxconn, times) = (optional("slim"), ["ctime", "rtime"].map(optional));
    let mut stat = Stat::default();
    let mut statuses = BTreeMap::<String, Arc<str>>::new();
    *reader.get_mut() = Cursor::new(body.into());
    reader
        .seek_raw(SeekFrom::Start(0), csv::Position::new())
        .map_err(|error| garbled(COMMAND, error.to_string()))?;
    let mut line = csv::StringRecord::new();
    while reader.read_record(&mut line).map_err(|error| garbled(COMMAND, error.to_string()))? {
        if line.len() < header.len() {
            return Err(garbled(COMMAND, format!("a row has {} of {} columns", line.len(), header.len())));
        }
        let counter = |at: usize| line[at].parse::<u64>().unwrap_or(0);
        let small = |at: usize| line[at].parse::<u32>().unwrap_or(0);
        let maxconn = maxconn.map(counter).filter(|limit| *limit > 0);
        let sessions =
            || line[scur].parse::<u64>().map_err(|_| garbled(COMMAND, "a row has no session count"));
        let failed = || failures.into_iter().flatten().map(counter).fold(0, u64::saturating_add);
        let all_errors = |errors| Answers { responses: errors, errors };
        // A failure is among the responses of a backend, for which HAProxy sends a 5xx itself, and not of a server.
        let answers = |unanswered: u64| match line[responses[4]].is_empty() {
            // A connection counts when it begins, and fails only after its retries.
            true => {
                Answers { responses: counter(stot), errors: failed() }
                    + all_errors(retried.map_or(0, counter))
            }
            false => Answers {
                responses: responses.map(counter).into_iter().fold(unanswered, u64::saturating_add),
                errors: counter(responses[4]).saturating_add(unanswered),
            },
        };

        // A request that is denied is among the responses, and a connection that is refused is not.
        let denied = || {
            let refused = denials.into_iter().flatten().map(counter).fold(0, u64::saturating_add);
            all_errors(refused) + Answers { responses: 0, errors: denied_requests.map_or(0, counter) }
        };
        // By type, not by name: a server may be called BACKEND.
        match (&line[kind], line[proxy].parse::<ProxyName>()) {
            ("0", Ok(proxy)) => {
                let open = matches!(&line[status], "OPEN" | "FULL");
                let frontend = Frontend {
                    open,
                    sessions: sessions()?,
                    maxconn,
                    total_sessions: counter(stot),
                    rate: counter(rate),
                    answers: answers(0) + denied(),
                    refusals: counter(responses[3]),
                };
                stat.frontends.insert(proxy, frontend);
            }
            ("1", Ok(proxy)) => {
                // A backend follows its servers. A hash may be static too, which this column does not tell.
                let weighting = match algorithm.map(|at| &line[at]) {
                    Some("static-rr") => Some(Weighting::Static),
                    Some("first") => Some(Weighting::First),
                    Some("leastconn") => Some(Weighting::Connections),
                    Some("source" | "uri" | "url_param" | "hdr" | "rdp-cookie" | "hash") => {
                        Some(Weighting::Keys)
                    }
                    _ => None,
                };
                if let Some(weighting) = weighting {
                    let servers = stat
                        .rows
                        .range_mut(RowId::first_of(&proxy)..)
                        .take_while(|(id, _)| id.backend == proxy);
                    let is_known =
                        |row: &Row| weighting == Weighting::Keys && row.weighting == Weighting::Static;
                    servers.filter(|(_, row)| !is_known(row)).for_each(|(_, row)| row.weighting = weighting);
                }
                stat.unpublished.extend(line[status].ends_with("(UNPUB)").then(|| proxy.clone()));
                let Answers { responses, errors } = answers(0);
                stat.backends.insert(proxy, Load { responses, errors, queue: counter(qcur), lately: None });
            }
            ("2", _) => {
                let Some(id) =
                    RowId::new(&line[proxy], &line[name]).ok().filter(|id| !stat.rows.contains_key(id))
                else {
                    stat.odd_rows.push(OddRow {
                        backend: line[proxy].into(),
                        server: line[name].into(),
                        why: Oddity::Name,
                    });
                    continue;
                };
                let last_passed = match line[last_check].trim_start_matches("* ") {
                    "" | "INI" | "UNK" => None,
                    result => Some(matches!(result, "L4OK" | "L6OK" | "L7OK" | "L7OKC" | "PROCOK")),
                };
                let row = Row {
                    bits: AdminBits(0),
                    health: Health::Unknown,
                    status: statuses
                        .entry(line[status].into())
                        .or_insert_with(|| line[status].into())
                        .clone(),
                    weight: effective.map_or(0, small),
                    throttled_weight: None,
                    configured_weight: 0,
                    weighting: if effective.zip(given).is_some_and(|(a, b)| line[a] != line[b]) {
                        Weighting::Static
                    } else {
                        Weighting::Requests
                    },
                    place: stat.rows.len() as u32,
                    name: None,
                    unchanged_for: Duration::from_secs(last_change.map_or(0, counter)),
                    backup: &line[bck] == "1",
                    tracks: Some(&line[tracked])
                        .filter(|name| !name.is_empty())
                        .and_then(|name| name.parse().ok()),
                    check: Some(Check {
                        last_passed,
                        score: small(score),
                        rise: small(rise),
                        fall: small(fall),
                    }),
                    check_off: false,
                    agent: Agent::None,
                    agent_word: match last_agent.map(|at| line[at].trim_start_matches("* ")) {
                        Some("INI" | "UNK") => AgentWord::NotAskedYet,
                        Some("L7OK" | "L7STS") => AgentWord::Health,
                        _ => AgentWord::Other,
                    },
                    ip: None,
                    port: 0,
                    sessions: sessions()?.saturating_add(counter(qcur)),
                    queued: counter(qcur),
                    maxconn,
                    latency_ms: times.into_iter().flatten().map(counter).fold(0, u64::saturating_add),
                    measured_rate: None,
                    total_sessions: counter(stot),
                    answers: answers(failed()) + all_errors(redispatched.map_or(0, counter)),
                    refusals: counter(responses[3]),
                    bytes: bytes
                        .filter(|_| line[responses[4]].is_empty())
                        .map(|(to, from)| (counter(to), counter(from))),
                    idle_for: line[lastsess].parse().ok().map(Duration::from_secs),
                    rate: counter(rate),
                };
                stat.rows.insert(id, row);
            }
            _ => {}
        }
    }
    *reader.get_mut() = Cursor::default();
    Ok(stat)
}
