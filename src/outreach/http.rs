//! HTTP to a URL that must not be shown.

use std::time::Duration;

use reqwest::{Client, Method, RequestBuilder, Response, Url, redirect};
use tokio::sync::OnceCell;

use crate::{inventory::SecretUrl, model::text};

pub const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Endpoint {
    url: SecretUrl,
    client: OnceCell<Client>,
}

pub fn cause(error: reqwest::Error) -> String {
    text::causes(&error.without_url())
}

impl Endpoint {
    pub fn new(url: SecretUrl) -> Self {
        Self { url, client: OnceCell::new() }
    }

    async fn client(&self) -> Result<&Client, String> {
        let plain = self.url.reveal().scheme() == "http";
        // A redirect would turn a POST into a GET, and pass for a delivery.
        let build = move || {
            let client = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
            if plain { client.tls_certs_only([]) } else { client }.build().map_err(cause)
        };
        // Reading the system's certificates would hold up the engine's thread.
        let off_thread =
            async || tokio::task::spawn_blocking(build).await.map_err(|error| error.to_string())?;
        self.client.get_or_try_init(off_thread).await
    }

    /// Sends a request to the URL as `place` changes it. Any status is an answer.
    pub async fn send(
        &self,
        method: Method,
        place: impl FnOnce(&mut Url),
        fill: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, String> {
        let mut url = self.url.reveal().clone();
        place(&mut url);
        fill(self.client().await?.request(method, url)).send().await.map_err(cause)
    }
}
