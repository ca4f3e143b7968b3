//! Everything that is printed passes through here: secrets are masked and control characters made visible.

const SECRET_WORDS: [&str; 14] = [
    "token",
    "password",
    "passwd",
    "_pass",
    "secret",
    "credential",
    "private_key",
    "privatekey",
    "key-data",
    "apikey",
    "api_key",
    "access-key",
    "access_key",
    "certificatekey",
];

/// Whether a key or a variable of this name is likely to hold a secret.
pub fn is_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

/// Masks the values of secret keys and the passwords in URLs. Every byte keeps its offset.
pub fn mask(line: &str) -> String {
    let mut out = line.to_owned();
    let mut hide =
        |start: usize, length: usize| out.replace_range(start..start + length, &"*".repeat(length));
    let mut done = 0;
    for (at, _) in line.match_indices([':', '=', ' ', ',']) {
        if at < done {
            continue;
        }
        let key = line[..at].trim_end_matches(['"', '\'', ' ', '\\']);
        let key = &key[key.floor_char_boundary(key.len().saturating_sub(64))..];
        let key = key.rsplit(|c: char| !c.is_alphanumeric() && !"_-".contains(c)).next().unwrap_or("");
        let value = line[at + 1..].trim_start_matches(' ');
        let start = line.len() - value.len();
        let is_assignment = line[at..].starts_with([':', '=']);
        let length = if let Some(authority) = line[at..].strip_prefix("://") {
            let end = authority.find(char::is_whitespace).unwrap_or(authority.len());
            authority[..end].rfind('@').map(|length| (at + 3, length))
        } else if (is_assignment && is_secret(key))
            || key == "Bearer"
            || (key.starts_with("--") && is_secret(key) && !value.starts_with('='))
        {
            Some((start, value_length(value, line[at..].starts_with(':'))))
        } else {
            None
        };
        if let Some((start, length)) = length {
            hide(start, length);
            done = start + length;
        }
    }
    out
}

/// A quoted value ends at its quote. A bare one after `=` ends at a space; after `:` it may hold anything.
fn value_length(value: &str, is_yaml: bool) -> usize {
    let end = match value.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let mut closers = value.match_indices(quote).skip(1).map(|(at, _)| at);
            closers
                .find(|&at| !value[..at].ends_with(['\\', quote]) && !value[at + 1..].starts_with(quote))
                .map(|at| at + 1)
        }
        _ if is_yaml || value.starts_with(['{', '[']) => None,
        _ => value.find(' '),
    };
    end.unwrap_or(value.len())
}

fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}')
}

/// One line that is safe to print.
pub fn clean(text: &str) -> String {
    let escape =
        |c: char| if is_unsafe(c) && c != '\t' { c.escape_default().to_string() } else { c.to_string() };
    mask(text).chars().map(escape).collect()
}

/// A line of a file that is safe to print, with every byte at its offset.
pub fn clean_source(line: &str) -> String {
    mask(line)
        .chars()
        .map(|c| if is_unsafe(c) && c != '\t' { "?".repeat(c.len_utf8()) } else { c.to_string() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_masked_and_the_rest_is_kept() {
        for (line, masked) in [
            ("token: a b", "token: ***"),
            ("h ip=1.2.3.4 ansible_become_pass='a b' x=1", "h ip=1.2.3.4 ansible_become_pass=***** x=1"),
            (r#"{"token": "a\"b", "cni": "x"}"#, r#"{"token": ******, "cni": "x"}"#),
            ("hcloud_token   = \"é\"", "hcloud_token   = ****"),
            ("server: https://u:p@h:6443", "server: https://***@h:6443"),
            ("k3s --token abc --x", "k3s --token *** --x"),
            (r#"["--token","abc","--x"]"#, r#"["--token",*****,"--x"]"#),
            ("k8sServiceHost: 10.0.0.1", "k8sServiceHost: 10.0.0.1"),
        ] {
            assert_eq!(mask(line), masked);
        }
        assert_eq!(clean("a\u{1b}[2J\n"), "a\\u{1b}[2J\\n");
    }
}
