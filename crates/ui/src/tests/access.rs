//! Who gets an answer.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::fixture::{Running, call};

const VIEWS: [&str; 4] = ["/api/map", "/api/table", "/api/nodes", "/api/addresses"];

/// The status, and the whole response.
fn get(server: &Running, path: &str, headers: &[&str]) -> (u16, String) {
    let (mut stream, mut response) = (TcpStream::connect(server.keys().0).unwrap(), String::new());
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nConnection: close\r\n{headers}\r\n").as_bytes())
        .unwrap();
    stream.read_to_string(&mut response).unwrap();
    (response[9..12].parse().unwrap(), response)
}

#[test]
fn flows_need_the_secret_of_this_run() {
    let (server, other) = (Running::start(), Running::start());
    server.record([call("shop/cart", "shop/db")]);
    let (host, secret) = server.keys();
    assert!(host.starts_with("127.0.0.1:"));
    let ask =
        |path, secret| get(&server, path, &["Host: localhost", &format!("Authorization: Bearer {secret}")]);
    for path in VIEWS {
        assert_eq!(get(&server, path, &["Host: localhost"]).0, 401);
        for wrong in ["", &secret[..31], other.keys().1] {
            assert_eq!(ask(path, wrong).0, 401, "{path}");
        }
        assert_eq!(ask(path, secret).0, 200, "{path}");
    }
    assert!(ask("/api/table", secret).1.contains("cart"));
    assert!(!get(&server, "/", &["Host: localhost"]).1.contains(secret));
    let (status, response) = ask("/api/map?all=perhaps", secret);
    assert!(status == 400 && response.contains("all"), "{response}");
}

#[test]
fn foreign_hosts_and_origins_are_refused_even_with_the_secret() {
    let server = Running::start();
    let secret = format!("Authorization: Bearer {}", server.keys().1);
    for (headers, expected) in [
        (&["Host: 127.0.0.1:12000", "Origin: http://127.0.0.1:12000"][..], 200),
        (&["Host: localhost:8000"], 200),
        (&["Host: [::1]:8000"], 200),
        (&[], 403),
        (&["Host: rebound.example:12000"], 403),
        (&["Host: localhost.rebound.example"], 403),
        (&["Host: rebound.example@localhost"], 403),
        (&["Host: localhost", "Host: rebound.example"], 403),
        (&["Host: localhost", "Origin: http://site.example"], 403),
        (&["Host: localhost", "Origin: null"], 403),
        (&["Host: localhost:12000", "Origin: http://localhost:3000"], 403),
    ] {
        for path in VIEWS.into_iter().chain(["/", "/main.js"]) {
            let (status, response) = get(&server, path, &[headers, &[&secret]].concat());
            assert_eq!(status, expected, "{path} with {headers:?}");
            assert!(response.contains("content-security-policy: default-src 'none';"), "{response}");
        }
    }
}
