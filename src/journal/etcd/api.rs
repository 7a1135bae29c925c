//! etcd's v3 API through its JSON gateway, which needs no protobuf compiler. Keys and values
//! are base64, and 64-bit numbers are strings.

use std::{
    collections::BTreeSet,
    error::Error,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use crate::{
    inventory::StoreSettings,
    journal::{StoreError, Usage},
    model::text,
};

/// Longer than an election, shorter than a lease.
const REQUEST_LIMIT: Duration = Duration::from_secs(3);
const PAGE: usize = 1000;

pub fn b64(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

pub fn number(value: &Value) -> u64 {
    value.as_str().and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

pub struct Pair {
    pub key: String,
    pub value: Vec<u8>,
    pub revision: u64,
    pub lease: u64,
}

pub fn pairs(range: &Value) -> Vec<Pair> {
    let bytes =
        |value: &Value| value.as_str().and_then(|text| STANDARD.decode(text).ok()).unwrap_or_default();
    let pair = |kv: &Value| Pair {
        key: String::from_utf8_lossy(&bytes(&kv["key"])).into(),
        value: bytes(&kv["value"]),
        revision: number(&kv["mod_revision"]),
        lease: number(&kv["lease"]),
    };
    range["kvs"].as_array().into_iter().flatten().map(pair).collect()
}

/// The end of the range of keys under `folder`, which ends in `/`.
pub fn end_of(folder: &str) -> String {
    b64(format!("{}0", &folder[..folder.len() - 1]))
}

pub fn put(key: &str, value: impl AsRef<[u8]>, lease: u64) -> Value {
    json!({"request_put": {"key": b64(key), "value": b64(value), "lease": lease.to_string()}})
}

pub fn get(key: &str) -> Value {
    json!({"request_range": {"key": b64(key)}})
}

/// The first page of them.
pub fn get_under(folder: &str) -> Value {
    json!({"request_range": {"key": b64(folder), "range_end": end_of(folder), "limit": PAGE}})
}

pub fn delete(key: &str) -> Value {
    json!({"request_delete_range": {"key": b64(key)}})
}

pub fn delete_under(folder: &str) -> Value {
    json!({"request_delete_range": {"key": b64(folder), "range_end": end_of(folder)}})
}

/// A comparison that holds while `key` is as it was at `revision`; 0 means absent.
pub fn unchanged(key: &str, revision: u64) -> Value {
    json!({"key": b64(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision.to_string()})
}

pub struct Api {
    http: reqwest::Client,
    endpoints: Vec<String>,
    preferred: AtomicUsize,
    login: Option<(String, String)>,
    token: Mutex<Option<String>>,
}

enum Miss {
    /// Another endpoint, or another try, may do better.
    Passing(String),
    Final(String),
}

impl Api {
    pub fn new(settings: &StoreSettings, password: Option<String>) -> Result<Self, StoreError> {
        let build = || -> Result<_, Box<dyn Error>> {
            let read = |path: &std::path::PathBuf| {
                std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))
            };
            let mut http = reqwest::Client::builder().no_proxy().connect_timeout(REQUEST_LIMIT);
            if let Some(ca) = &settings.ca {
                http = http.tls_certs_only(reqwest::Certificate::from_pem_bundle(&read(ca)?)?);
            } else if settings.etcd.iter().all(|url| url.starts_with("http://")) {
                http = http.tls_certs_only([]); // loading the system's roots takes longer than a wave
            }
            if let (Some(cert), Some(key)) = (&settings.cert, &settings.key) {
                http = http.identity(reqwest::Identity::from_pem(
                    &[read(cert)?, b"\n".into(), read(key)?].concat(),
                )?);
            }
            let password = || password.clone().ok_or("`user` is set, but HAFLEET_ETCD_PASSWORD is not");
            let login =
                settings.user.clone().map(|user| password().map(|password| (user, password))).transpose()?;
            Ok((http.build()?, login))
        };
        let (http, login) = build().map_err(|error| StoreError::Unavailable {
            place: "etcd".into(),
            cause: text::causes(&*error),
        })?;
        let endpoints = settings.etcd.iter().map(|url| url.trim().trim_end_matches('/').into()).collect();
        Ok(Self { http, endpoints, preferred: AtomicUsize::new(0), login, token: Mutex::default() })
    }

    pub fn place(&self) -> String {
        text::without_passwords(format!("etcd at {}", self.endpoints.join(", ")))
    }

    /// Each member's URL, with how much of its quota it uses if it says so.
    pub async fn members(&self) -> Vec<(String, Result<Option<Usage>, String>)> {
        let ask = async |(endpoint, url): (usize, &String)| {
            let usage = async {
                let used = match self.call_one(endpoint, "maintenance/status", &json!({})).await {
                    Ok(status) => number(&status["dbSize"]),
                    // Later versions tell only root.
                    Err(Miss::Final(_)) => return Ok(None),
                    Err(Miss::Passing(why)) => return Err(why),
                };
                Ok(self.quota(url).await.map(|limit| Usage { used, limit }))
            };
            (text::without_passwords(url.clone()), usage.await)
        };
        futures::future::join_all(self.endpoints.iter().enumerate().map(ask)).await
    }

    /// Only the metrics have it.
    async fn quota(&self, url: &str) -> Option<u64> {
        let metrics = self.http.get(format!("{url}/metrics")).timeout(REQUEST_LIMIT).send().await.ok()?;
        let metrics = metrics.text().await.ok()?;
        let quota = metrics.lines().find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes "))?;
        quota.parse::<f64>().ok().filter(|it| *it > 0.0).map(|it| it as u64)
    }

    pub fn unavailable(&self, cause: impl Into<String>) -> StoreError {
        StoreError::Unavailable { place: self.place(), cause: cause.into() }
    }

    fn token(&self) -> std::sync::MutexGuard<'_, Option<String>> {
        self.token.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn request(&self, endpoint: usize, path: &str, body: &Value) -> reqwest::RequestBuilder {
        let request = self.http.post(format!("{}/v3/{path}", self.endpoints[endpoint])).json(body);
        // A member that has lost its quorum then fails at once, and the next one is tried.
        let request = request.header("Grpc-Metadata-hasleader", "true");
        match self.token().as_ref().filter(|_| path != "auth/authenticate") {
            Some(token) => request.header("Authorization", token),
            None => request,
        }
    }

    async fn post(&self, endpoint: usize, path: &str, body: &Value) -> Result<Value, Miss> {
        let passing = |error: reqwest::Error| Miss::Passing(text::causes(&error.without_url()));
        let response =
            self.request(endpoint, path, body).timeout(REQUEST_LIMIT).send().await.map_err(passing)?;
        let status = response.status();
        let said = response.text().await.map_err(passing)?;
        match serde_json::from_str::<Value>(&said) {
            Ok(reply) if status.is_success() && reply["error"].is_null() => Ok(reply),
            reply => {
                let reply = reply.unwrap_or_default();
                let message = reply["message"].as_str().or(reply["error"]["message"].as_str());
                // Without etcd's own JSON, the answer is about this endpoint and not the request.
                let Some(message) = message.map(String::from) else {
                    let url = text::without_passwords(self.endpoints[endpoint].clone());
                    return Err(Miss::Passing(match status {
                        reqwest::StatusCode::NOT_FOUND => {
                            format!(
                                "{url} has no JSON gateway ({status}); start etcd with --enable-grpc-gateway"
                            )
                        }
                        reqwest::StatusCode::UNAUTHORIZED => {
                            *self.token() = None;
                            format!("{url} answers {status}")
                        }
                        _ => format!("{url} answers {status}: {:.200}", said.trim()),
                    }));
                };
                let expired =
                    status == reqwest::StatusCode::UNAUTHORIZED || message.contains("auth store is old");
                if expired {
                    *self.token() = None;
                }
                Err(if status.is_client_error() && !expired && status.as_u16() != 408 {
                    Miss::Final(message)
                } else {
                    Miss::Passing(message)
                })
            }
        }
    }

    async fn call_one(&self, endpoint: usize, path: &str, body: &Value) -> Result<Value, Miss> {
        if let Some((name, password)) = self.login.as_ref().filter(|_| self.token().is_none()) {
            let reply = self
                .post(endpoint, "auth/authenticate", &json!({"name": name, "password": password}))
                .await?;
            *self.token() = reply["token"].as_str().map(Into::into);
        }
        self.post(endpoint, path, body).await
    }

    /// Tries every endpoint, for as long as an election takes. A request may therefore be
    /// carried out twice, so each one must be safe to repeat.
    pub async fn call(&self, path: &str, body: Value) -> Result<Value, StoreError> {
        let started = tokio::time::Instant::now();
        loop {
            let mut causes = BTreeSet::new();
            for _ in &self.endpoints {
                let endpoint = self.preferred.load(Relaxed);
                match self.call_one(endpoint, path, &body).await {
                    Ok(reply) => return Ok(reply),
                    Err(Miss::Final(message)) => return Err(self.unavailable(message)),
                    Err(Miss::Passing(message)) => causes.insert(message),
                };
                let _ = self.preferred.compare_exchange(
                    endpoint,
                    (endpoint + 1) % self.endpoints.len(),
                    Relaxed,
                    Relaxed,
                );
            }
            if started.elapsed() > REQUEST_LIMIT + Duration::from_secs(1) {
                return Err(self.unavailable(text::join(causes, "; ")));
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// `Ok` with the new revision if every comparison held; otherwise what `or_else` read.
    pub async fn transact(
        &self,
        compare: &[Value],
        then: &[Value],
        or_else: &[Value],
    ) -> Result<Result<u64, Vec<Option<Pair>>>, StoreError> {
        let reply =
            self.call("kv/txn", json!({"compare": compare, "success": then, "failure": or_else})).await?;
        if reply["succeeded"] == true {
            return Ok(Ok(number(&reply["header"]["revision"])));
        }
        Ok(Err((0..or_else.len()).map(|at| pairs(&reply["responses"][at]["response_range"]).pop()).collect()))
    }

    /// Ranges as they all were at one moment.
    pub async fn read<const N: usize>(&self, ranges: [Value; N]) -> Result<[Value; N], StoreError> {
        let mut reply = self.call("kv/txn", json!({"success": ranges[..]})).await?;
        Ok(std::array::from_fn(|at| reply["responses"][at]["response_range"].take()))
    }

    /// Everything under `folder`, a page at a time. No past revision is named, so compaction
    /// cannot take it away.
    pub async fn under(&self, folder: &str) -> Result<Vec<Pair>, StoreError> {
        self.written_under(folder, 0).await
    }

    /// Those that were last written at `revision` or later.
    pub async fn written_under(&self, folder: &str, revision: u64) -> Result<Vec<Pair>, StoreError> {
        let mut all: Vec<Pair> = Vec::new();
        loop {
            let from = all.last().map_or(folder.into(), |last| format!("{}\0", last.key));
            let page = self
                .call("kv/range", json!({"key": b64(from), "range_end": end_of(folder), "limit": PAGE, "min_mod_revision": revision}))
                .await?;
            all.extend(pairs(&page));
            if page["more"] != true {
                return Ok(all);
            }
        }
    }

    /// Resolves at the next change under `folder`, or never if the watch cannot be made.
    pub async fn watch(&self, folder: &str) {
        let body = json!({"create_request": {"key": b64(folder), "range_end": end_of(folder)}});
        if let Ok(mut stream) = self.request(self.preferred.load(Relaxed), "watch", &body).send().await {
            while let Ok(Some(message)) = stream.chunk().await {
                if memchr::memmem::find(&message, b"\"events\"").is_some() {
                    return;
                }
            }
        }
        std::future::pending().await
    }
}
