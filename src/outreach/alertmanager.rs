//! The part of Alertmanager's API v2 that silences need.

use std::{collections::BTreeSet, sync::Mutex, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::{Deserialize, Serialize};

use crate::{
    http::{self, Endpoint},
    inventory::Alertmanager,
    latest::lock,
    model::text,
};

/// A member that is slower to say who its peers are does not hold up the end of a command.
const STATUS_WITHIN: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Matcher {
    pub name: String,
    pub value: String,
    pub is_regex: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Silence {
    /// With one, posting the silence renews it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub matchers: Vec<Matcher>,
    pub starts_at: Timestamp,
    pub ends_at: Timestamp,
    pub created_by: String,
    pub comment: String,
}

#[derive(Deserialize)]
struct Listed {
    #[serde(flatten)]
    silence: Silence,
    status: Status,
}

#[derive(Deserialize)]
struct Status {
    state: State,
}

#[derive(Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum State {
    Pending,
    Active,
    Expired,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MemberStatus {
    cluster: Gossip,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Gossip {
    name: String,
    peers: Vec<Peer>,
}

#[derive(Deserialize)]
struct Peer {
    name: String,
}

pub struct Cluster {
    pub members: Vec<Api>,
}

impl Cluster {
    pub fn new(settings: &Alertmanager, token: Option<&String>) -> Self {
        let member =
            |url: &_| Api { endpoint: Endpoint::new(Clone::clone(url), settings.access(), token.cloned()) };
        Self { members: settings.url.iter().map(member).collect() }
    }

    /// Does `work` on every member that will not hear of it from a peer. Doing it on two peers would make every silence twice.
    pub async fn reach_all<'a, F>(&'a self, work: impl Fn(&'a Api) -> F) -> Result<(), String>
    where
        F: Future<Output = Result<(), String>>,
    {
        if let [only] = &self.members[..] {
            return work(only).await;
        }
        let (reached, turn) = (Mutex::new(BTreeSet::new()), tokio::sync::Mutex::new(()));
        let (reached, turn, work) = (&reached, &turn, &work);
        let reach = |member: &'a Api| async move {
            let gossip = tokio::time::timeout(STATUS_WITHIN, member.gossip()).await;
            let Gossip { name, peers } = gossip.map_err(|_| "it does not answer")??;
            let _one_at_a_time = turn.lock().await;
            if !lock(reached).contains(&name) {
                work(member).await?;
                lock(reached).extend(peers.into_iter().map(|peer| peer.name));
            }
            Ok::<_, String>(())
        };
        let results = join_all(self.members.iter().map(reach)).await.into_iter().zip(&self.members);
        let failed =
            results.filter_map(|(result, member)| Some(format!("{}: {}", member.host(), result.err()?)));
        Some(text::join(failed, "; ")).filter(|it| !it.is_empty()).map_or(Ok(()), Err)
    }
}

pub struct Api {
    endpoint: Endpoint,
}

impl Api {
    pub fn host(&self) -> String {
        self.endpoint.host()
    }

    async fn send(&self, method: Method, path: &[&str], body: Option<&Silence>) -> Result<Response, String> {
        let place = |url: &mut Url| http::append(url, &[&["api", "v2"], path].concat());
        self.endpoint
            .send(method, place, |request| body.into_iter().fold(request, RequestBuilder::json))
            .await
    }

    async fn call(&self, method: Method, path: &[&str], body: Option<&Silence>) -> Result<Response, String> {
        let response = self.send(method, path, body).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let said = self.endpoint.gist(&response.text().await.unwrap_or_default());
        Err(format!("it answered {status} {said}").trim_end().into())
    }

    /// One that will not say has no peers.
    async fn gossip(&self) -> Result<Gossip, String> {
        Ok(self
            .send(Method::GET, &["status"], None)
            .await?
            .json::<MemberStatus>()
            .await
            .unwrap_or_default()
            .cluster)
    }

    /// Everybody's, but for those that have ended.
    pub async fn silences(&self) -> Result<Vec<Silence>, String> {
        let listed = self.call(Method::GET, &["silences"], None).await?.json::<Vec<Listed>>().await;
        let listed = listed.map_err(http::cause)?.into_iter();
        let mut live =
            Vec::from_iter(listed.filter(|it| it.status.state != State::Expired).map(|it| it.silence));
        // So that of two alike, every member keeps the same one.
        live.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(live)
    }

    pub async fn post(&self, silence: &Silence) -> Result<(), String> {
        self.call(Method::POST, &["silences"], Some(silence)).await.map(drop)
    }

    pub async fn end(&self, id: &str) -> Result<(), String> {
        self.call(Method::DELETE, &["silence", id], None).await.map(drop)
    }
}
