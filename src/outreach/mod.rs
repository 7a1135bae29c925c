//! Tells those around a change: `[notify]`'s receivers, and Alertmanager.
//!
//! It only listens to the event stream. Hearing an event queues it, tasks do the I/O, and a
//! failure is one warning. The engine never waits for any of it; the end of a command does, briefly.

mod alertmanager;
mod receiver;
mod silences;

use std::{
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::mpsc, task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;

use self::{alertmanager::Cluster, receiver::Receiver, silences::Silencer};
use crate::{
    http::Endpoint,
    inventory::{Access, Inventory, SecretUrl},
    journal::Catalog,
    latest::{Latest, lock},
    model::{Clock, Diagnosis, Notice, Severity, Topic},
    view::notify::{Message, Teller},
};

pub const WEBHOOK_VARIABLE: &str = "HAFLEET_NOTIFY_WEBHOOK";
/// How long the end of a command waits for what is still on its way.
const LAST_CALL: Duration = Duration::from_secs(3);
/// More than a repair on every node of a large fleet.
const QUEUE_LENGTH: usize = 8192;

pub type Warn = Arc<dyn Fn(String) + Send + Sync>;

/// What comes from the process's environment.
pub struct Environment {
    pub webhook: Option<String>,
    pub alertmanager_token: Option<String>,
    pub search_path: Vec<PathBuf>,
}

/// The one warning that a neighbour is good for.
#[derive(Clone)]
struct Complaint {
    about: &'static str,
    made: Arc<AtomicBool>,
    warn: Warn,
}

impl Complaint {
    fn make(&self, why: &str) {
        if !self.made.swap(true, Relaxed) {
            (self.warn)(format!(
                "{} failed: {why}. The run is not affected, and this is said once",
                self.about
            ));
        }
    }
}

/// The variable counts only with a `[notify]` section, so that a practice fleet tells nobody.
fn receivers(inventory: &Inventory, environment: &Environment) -> Vec<Result<Receiver, String>> {
    let Some(notify) = &inventory.notify else { return Vec::new() };
    let folder = std::path::absolute(&inventory.path).ok().and_then(|path| Some(path.parent()?.to_owned()));
    let command = notify
        .command
        .clone()
        .map(|argv| Ok(Receiver::Command { argv, folder: folder.unwrap_or(".".into()) }));
    let webhook = match environment.webhook.as_ref().filter(|url| !url.trim().is_empty()) {
        Some(url) => Some(url.parse::<SecretUrl>().map_err(|error| format!("{WEBHOOK_VARIABLE}: {error}"))),
        None => notify.webhook.clone().map(Ok),
    };
    let webhook = webhook
        .map(|url| url.map(|url| Receiver::Webhook(Endpoint::new(url, Access::default(), None).into())));
    match (command, webhook) {
        (None, None) => {
            vec![Err(format!("it has no `command` or `webhook`, and {WEBHOOK_VARIABLE} is not set"))]
        }
        (command, webhook) => command.into_iter().chain(webhook).collect(),
    }
}

pub struct Outreach {
    teller: Mutex<Teller>,
    queues: Mutex<Vec<(mpsc::Sender<Message>, Complaint)>>,
    /// Receivers that cannot be used, which is said when there is something to tell them.
    unusable: Vec<(String, Complaint)>,
    silencer: Option<Arc<Silencer>>,
    tasks: Mutex<Vec<(JoinHandle<()>, Complaint)>>,
    closing: CancellationToken,
    /// When a receiver that has answered 429 is tried again.
    next_try: Arc<Latest<Option<Instant>>>,
}

impl Outreach {
    pub fn start(
        inventory: &Inventory,
        environment: &Environment,
        operator: String,
        catalog: Catalog,
        clock: Clock,
        warn: Warn,
    ) -> Self {
        let (closing, next_try) = (CancellationToken::new(), Arc::<Latest<_>>::default());
        let complaint = |about| Complaint { about, made: Arc::default(), warn: warn.clone() };
        let (mut queues, mut unusable, mut tasks) = (Vec::new(), Vec::new(), Vec::new());
        for receiver in receivers(inventory, environment) {
            match receiver {
                Ok(receiver) => {
                    let ((queue, queued), complaint) =
                        (mpsc::channel(QUEUE_LENGTH), complaint(receiver.name()));
                    let task = tokio::spawn(receiver.deliver(
                        queued,
                        closing.clone(),
                        complaint.clone(),
                        next_try.clone(),
                    ));
                    tasks.push((task, complaint.clone()));
                    queues.push((queue, complaint));
                }
                Err(why) => unusable.push((why, complaint("[notify]"))),
            }
        }
        let silencer = inventory.alertmanager.as_ref().map(|settings| {
            let cluster = Cluster::new(settings, environment.alertmanager_token.as_ref());
            let silencer = Arc::new(Silencer::new(inventory, settings, cluster, catalog, clock));
            let complaint = complaint("keeping Alertmanager's silences");
            tasks.push((tokio::spawn(silencer.clone().run(closing.clone(), complaint.clone())), complaint));
            silencer
        });
        Self {
            silencer,
            teller: Teller::new(inventory.name.clone(), operator).into(),
            queues: queues.into(),
            unusable,
            tasks: tasks.into(),
            closing,
            next_try,
        }
    }

    /// Never waits.
    pub fn hear(&self, notice: &Notice) {
        self.silencer.iter().for_each(|silencer| silencer.hear(notice));
        let Some(message) = lock(&self.teller).tell(notice) else { return };
        self.unusable.iter().for_each(|(why, complaint)| complaint.make(why));
        for (queue, complaint) in &*lock(&self.queues) {
            if queue.try_send(message.clone()).is_err() {
                complaint.make("it is too far behind, so messages are dropped");
            }
        }
    }

    /// Gives what is queued its last chance. Returns notes on the silences that outlive the command.
    pub async fn finish(&self) -> Vec<String> {
        lock(&self.queues).clear();
        self.closing.cancel();
        let (tasks, ended) = (std::mem::take(&mut *lock(&self.tasks)), Instant::now());
        let deadline =
            || self.next_try.get().unwrap_or(ended).clamp(ended, ended + receiver::LONGEST_WAIT) + LAST_CALL;
        for (mut task, complaint) in tasks {
            while tokio::time::timeout_at(deadline(), &mut task).await.is_err() {
                if deadline() <= Instant::now() {
                    complaint.make("it had not answered when the command ended");
                    task.abort();
                    let _ = task.await;
                    break;
                }
            }
        }
        self.silencer.iter().flat_map(|silencer| silencer.parting_words()).collect()
    }
}

fn diagnosis(topic: Topic, found: Result<String, String>, fix: &'static str) -> Diagnosis {
    let (severity, fix) = if found.is_ok() { (Severity::Ok, None) } else { (Severity::Error, Some(fix)) };
    Diagnosis { severity, topic, finding: found.unwrap_or_else(|why| why), fix, nodes: Vec::new() }
}

/// `doctor`'s findings. Nothing is posted or run.
pub async fn examine(inventory: &Inventory, environment: &Environment) -> Vec<Diagnosis> {
    let mut findings = Vec::new();
    for receiver in receivers(inventory, environment) {
        let found = match receiver {
            Ok(receiver) => match receiver.probe(&environment.search_path).await {
                Ok(how) => Ok(format!("{} {how}", receiver.name())),
                Err(why) => Err(format!("{} cannot be reached: {why}", receiver.name())),
            },
            Err(why) => Err(why),
        };
        findings.push(diagnosis(
            Topic::Notify,
            found,
            "correct [notify] (docs/reference/notify.md); runs go on without it",
        ));
    }
    if let Some(settings) = &inventory.alertmanager {
        let cluster = Cluster::new(settings, environment.alertmanager_token.as_ref());
        let read = cluster.members.iter().map(async |member| {
            let (host, label) = (member.host(), &settings.node_label);
            let found = match member.silences().await {
                Ok(_) => Ok(format!("its silences can be read at {host}; nodes are matched by `{label}`")),
                Err(why) => Err(format!("its silences cannot be read at {host}: {why}")),
            };
            let fix = "correct `url`, or set HAFLEET_ALERTMANAGER_TOKEN; runs go on without silences";
            diagnosis(Topic::Alertmanager, found, fix)
        });
        findings.extend(futures::future::join_all(read).await);
    }
    findings
}
