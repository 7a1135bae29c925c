//! HTTP to a URL that must not be shown.

use std::{error::Error, sync::LazyLock, time::Duration};

use regex::Regex;
use reqwest::{Certificate, Client, Method, Proxy, RequestBuilder, Response, Url, redirect};
use tokio::sync::OnceCell;

use crate::{
    inventory::{Access, SecretUrl},
    model::text,
};

pub const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Endpoint {
    url: SecretUrl,
    access: Access,
    token: Option<String>,
    follows_redirects: bool,
    client: OnceCell<Client>,
}

pub fn cause(error: reqwest::Error) -> String {
    text::causes(&error.without_url())
}

/// Adds to the URL's path, and keeps its query. The operator may have written the start of `path` already.
pub fn append(url: &mut Url, path: &[&str]) {
    let given = url.path().trim_end_matches('/').to_owned();
    let overlap =
        (2..=path.len()).rfind(|length| given.ends_with(&format!("/{}", path[..*length].join("/"))));
    url.set_path(&given);
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop_if_empty().extend(&path[overlap.unwrap_or(0)..]);
    }
}

impl Endpoint {
    pub fn new(url: SecretUrl, access: Access, token: Option<String>) -> Self {
        Self { url, access, token, follows_redirects: false, client: OnceCell::new() }
    }

    /// Only for reads: a redirect would turn a POST into a GET, and pass for a delivery.
    pub fn following_redirects(self) -> Self {
        Self { follows_redirects: true, ..self }
    }

    pub fn host(&self) -> String {
        self.url.reveal().origin().ascii_serialization()
    }

    async fn client(&self) -> Result<&Client, String> {
        let Access { headers, proxy, ca } = self.access.clone();
        let is_plain = [&self.url].into_iter().chain(&proxy).all(|it| it.reveal().scheme() == "http");
        let redirects = if self.follows_redirects { Default::default() } else { redirect::Policy::none() };
        let build = move || -> Result<_, Box<dyn Error + Send + Sync>> {
            let mut client =
                Client::builder().timeout(TIMEOUT).redirect(redirects).default_headers(headers.0);
            if let Some(proxy) = proxy {
                client = client.proxy(Proxy::all(proxy.reveal().clone())?);
            }
            if let Some(ca) = ca {
                let pem =
                    std::fs::read(&ca).map_err(|error| format!("cannot read {}: {error}", ca.display()))?;
                client = client.tls_certs_only(Certificate::from_pem_bundle(&pem)?);
            } else if is_plain {
                client = client.tls_certs_only([]);
            }
            Ok(client.build()?)
        };
        // Reading the system's certificates would hold up the engine's thread.
        let off_thread = async || {
            let built = tokio::task::spawn_blocking(build).await.map_err(|error| error.to_string())?;
            built.map_err(|error| text::causes(&*error))
        };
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
        let request = self.client().await?.request(method, url);
        fill(self.token.iter().fold(request, RequestBuilder::bearer_auth)).send().await.map_err(cause)
    }

    /// The start of an error page as one line, without any of our secrets that it repeats.
    pub fn gist(&self, page: &str) -> String {
        static MARKUP: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?is)<head.*?</head>|<(/?[a-z][a-z0-9]*(\s[^<>]*)?/?|![^<>]*)>")
                .expect("it is valid")
        });
        static CREDENTIAL: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"Basic [A-Za-z0-9+/]*[A-Z0-9][A-Za-z0-9+/]+=*").expect("it is valid")
        });
        /// Shorter values, such as a tenant's name, may be a part of any word.
        const SHORTEST_SECRET: usize = 8;
        let url = self.url.reveal();
        let pairs = || url.query().into_iter().flat_map(|it| it.split('&')).filter(|it| it.contains('='));
        let in_query = pairs().filter_map(|it| Some(it.split_once('=')?.1));
        let in_headers = self.access.headers.0.values().filter_map(|it| it.to_str().ok()?.rsplit(' ').next());
        let values = in_query.chain(in_headers).filter(|it| it.len() >= SHORTEST_SECRET);
        let secrets = values
            .chain(pairs())
            .chain(url.password())
            .chain(self.token.as_deref())
            .filter(|it| !it.is_empty());
        let page = secrets.fold(page.to_owned(), |page, secret| page.replace(secret, "***"));
        let page = CREDENTIAL.replace_all(&page, "Basic ***");
        format!("{:.300}", text::join(MARKUP.replace_all(&page, " ").split_whitespace(), " "))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_page_that_repeats_the_request_shows_no_secret() {
        let url = "http://op:pw@p.test/?token=t1".parse().unwrap();
        let endpoint = super::Endpoint::new(url, Default::default(), None);
        let gist = endpoint.gist("Basic login failed: GET /?token=t1 authorization: Basic b3A6cHc=");
        assert_eq!(gist, "Basic login failed: GET /?*** authorization: Basic ***");
    }

    #[test]
    fn a_path_is_added_once_and_before_the_query() {
        for (base, expected) in [
            ("http://p.test", "/api/v1/query"),
            ("http://p.test/prometheus/?org=1", "/prometheus/api/v1/query?org=1"),
            ("http://p.test/api", "/api/api/v1/query"),
            ("http://p.test/api/v1/", "/api/v1/query"),
            ("http://p.test/x/api/v1/query", "/x/api/v1/query"),
        ] {
            let mut url = base.parse().unwrap();
            super::append(&mut url, &["api", "v1", "query"]);
            assert_eq!(url.as_str(), format!("http://p.test{expected}"));
        }
    }
}
