//! Ranges drawn side by side on one scale.

use crate::finding::Region;
use crate::net;
use crate::redact::clean;

const COLUMNS: u128 = 32;

/// The scale spans the ranges that clash. A range beyond it is an arrow at the edge.
pub fn draw(regions: &[Region]) -> String {
    let bounds =
        |region: &Region| (net::number(region.range.network()), net::number(region.range.broadcast()));
    let framed = || regions.iter().filter(|region| region.clashes || region.name == "network").map(bounds);
    let (low, high) = (
        framed().map(|(start, _)| start).min().unwrap_or(0),
        framed().map(|(_, end)| end).max().unwrap_or(0),
    );
    let column = |address: u128| (address.clamp(low, high) - low) / ((high - low) / COLUMNS + 1);
    let names: Vec<String> = regions.iter().map(|region| clean(&region.name)).collect();
    let range_width = regions.iter().map(|region| net::show(region.range).len()).max().unwrap_or(0);
    let row = |(region, name): (&Region, &String)| {
        let (start, end) = bounds(region);
        let cell = |n: u128| match n {
            0 if end < low => '◀',
            _ if n == COLUMNS - 1 && start > high => '▶',
            _ if end < low || start > high || n < column(start) || n > column(end) => '·',
            _ if region.clashes => '█',
            _ => '░',
        };
        format!(
            "{:range_width$}  {}  {name}",
            net::show(region.range),
            (0..COLUMNS).map(cell).collect::<String>()
        )
    };
    regions.iter().zip(&names).map(row).collect::<Vec<_>>().join("\n")
}
