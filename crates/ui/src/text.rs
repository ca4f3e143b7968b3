//! Text from the cluster, made safe to show.

const LONGEST_TEXT: usize = 512;

/// Cuts a string short, and spells out the characters that would hide or reorder others.
pub fn text(raw: &str) -> String {
    let mut shown = String::new();
    for character in raw.chars() {
        if shown.len() >= LONGEST_TEXT {
            return shown + "…";
        }
        match character {
            '\'' | '"' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}
