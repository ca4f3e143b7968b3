//! Who may ask. Loopback is open to every site in the user's browser, and to every user of the machine.

use std::io;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{StatusCode, uri::Authority};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

/// With Trusted Types and no policy, the browser refuses every way of turning a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
];

#[derive(Clone)]
pub struct Secret(Arc<str>);

impl Secret {
    pub fn new() -> io::Result<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes)
            .map_err(|error| io::Error::other(format!("no random numbers: {error}")))?;
        Ok(Self(format!("{:032x}", u128::from_ne_bytes(bytes)).into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub async fn only_with_the_secret(State(secret): State<Secret>, request: Request, next: Next) -> Response {
    let offered = request.headers().get(header::AUTHORIZATION);
    let offered = offered.and_then(|value| value.as_bytes().strip_prefix(b"Bearer ")).unwrap_or_default();
    if offered.ct_eq(secret.0.as_bytes()).into() {
        return next.run(request).await;
    }
    let message = "Open the whole address that `bootlace ui` printed. Its secret is new for each run.";
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], message).into_response()
}

pub async fn only_from_the_page(request: Request, next: Next) -> Response {
    let mut response = match is_local(request.headers()) {
        true => next.run(request).await,
        false => (StatusCode::FORBIDDEN, "The Host or Origin is foreign. Use 127.0.0.1 or localhost.")
            .into_response(),
    };
    let headers =
        HEADERS.map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}

/// A site whose name resolves to loopback still gives that name. The port may differ, as through `ssh -L`.
fn is_local(headers: &HeaderMap) -> bool {
    let [host] = headers.get_all(header::HOST).iter().collect::<Vec<_>>()[..] else { return false };
    let Ok(host) = Authority::try_from(host.as_bytes()) else { return false };
    let own_origin = format!("http://{host}");
    ["127.0.0.1", "localhost", "[::1]"].contains(&host.host())
        && !host.as_str().contains('@')
        && headers.get_all(header::ORIGIN).iter().all(|origin| *origin == *own_origin)
}
