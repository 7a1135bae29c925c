//! The part of Alertmanager's API v2 that silences need.

use jiff::Timestamp;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::{Deserialize, Serialize};

use super::http::{self, Endpoint};
use crate::inventory::SecretUrl;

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

pub struct Api {
    endpoint: Endpoint,
    token: Option<String>,
}

impl Api {
    pub fn new(url: SecretUrl, token: Option<String>) -> Self {
        Self { endpoint: Endpoint::new(url), token }
    }

    async fn call(&self, method: Method, path: &[&str], body: Option<&Silence>) -> Result<Response, String> {
        let place = |url: &mut Url| {
            if let Ok(mut segments) = url.path_segments_mut() {
                segments.pop_if_empty().extend(["api", "v2"]).extend(path);
            }
        };
        let fill = |request: RequestBuilder| {
            let request = self.token.iter().fold(request, |request, token| request.bearer_auth(token));
            body.into_iter().fold(request, RequestBuilder::json)
        };
        let response = self.endpoint.send(method, place, fill).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let said: String = response.text().await.unwrap_or_default().trim().chars().take(200).collect();
        Err(format!("it answered {status} {said}").trim_end().into())
    }

    /// Everybody's, but for those that have ended.
    pub async fn silences(&self) -> Result<Vec<Silence>, String> {
        let listed = self.call(Method::GET, &["silences"], None).await?.json::<Vec<Listed>>().await;
        let listed = listed.map_err(http::cause)?.into_iter();
        Ok(listed.filter(|it| it.status.state != State::Expired).map(|it| it.silence).collect())
    }

    pub async fn post(&self, silence: &Silence) -> Result<(), String> {
        self.call(Method::POST, &["silences"], Some(silence)).await.map(drop)
    }

    pub async fn end(&self, id: &str) -> Result<(), String> {
        self.call(Method::DELETE, &["silence", id], None).await.map(drop)
    }
}
