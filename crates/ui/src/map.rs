//! Which boxes and lines the map has.
//!
//! No drawing of hundreds of boxes can be read at once. So a large cluster is drawn as its namespaces, and a
//! large namespace as its drops and its best connected workloads. The [`Index`] reaches all the rest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::clock::Millis;
use crate::links::{LinkKind, Tally};
use crate::place::{Kind, Place};
use crate::ports::Port;
use crate::traffic::Traffic;

/// Boxes and lines that a window holds at a readable size.
pub const READABLE: Budget = Budget { boxes: 30, lines: 50 };
/// Beyond these, a layout takes too long.
pub const DRAWABLE: Budget = Budget { boxes: 450, lines: 700 };
const MOST_LISTED: usize = 500;

#[derive(Clone, Copy)]
pub struct Budget {
    pub boxes: usize,
    pub lines: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scope {
    /// Empty for the whole cluster.
    pub namespace: String,
    /// A place whose connections alone are drawn.
    pub focus: String,
    /// Draws more than is readable without zooming.
    pub all: bool,
    pub chatter: bool,
    /// Narrows the index.
    pub find: String,
}

#[derive(Serialize)]
pub struct Graph {
    pub boxes: Vec<Tile>,
    pub edges: Vec<Edge>,
    /// How many boxes are left out, and how many lines.
    pub folded: [usize; 2],
}

#[derive(Serialize)]
pub struct Tile {
    #[serde(flatten)]
    pub place: Place,
    /// Of all that passes here.
    pub tally: Tally,
    pub serves: Vec<Port>,
    /// The drops that were meant for this box.
    pub refused: u64,
    /// In a namespace.
    pub workloads: usize,
    /// Its lines that are left out.
    pub hidden: usize,
}

#[derive(Serialize)]
pub struct Edge {
    pub from: String,
    pub to: String,
    pub tally: Tally,
}

/// A link, by the boxes that it passes.
struct Strand<'a> {
    places: Vec<Place>,
    tally: &'a Tally,
}

type Line<'a> = (&'a String, &'a String);

impl Strand<'_> {
    fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        self.places.windows(2).map(|pair| (&pair[0].id, &pair[1].id))
    }
}

impl Graph {
    pub fn new(traffic: &Traffic, scope: &Scope, now: Millis) -> Self {
        let wanted = traffic.links.iter().filter(|(link, _)| {
            (scope.chatter || link.kind != LinkKind::Chatter)
                && link.path.touches(&scope.namespace, &scope.focus)
        });
        let mut strands: Vec<_> = wanted
            .map(|(link, tally)| Strand { places: link.path.places().cloned().collect(), tally })
            .collect();

        let places: BTreeSet<_> = strands.iter().flat_map(|strand| &strand.places).collect();
        let mut workloads = BTreeMap::<String, usize>::new();
        if scope.namespace.is_empty() && scope.focus.is_empty() && places.len() > READABLE.boxes {
            for place in places.into_iter().filter(|place| place.kind == Kind::Workload) {
                *workloads.entry(place.region().id).or_default() += 1;
            }
            for strand in &mut strands {
                strand.places = strand.places.iter().map(Place::region).collect();
                strand.places.dedup();
            }
        }
        let mut graph = Self::of(&strands, if scope.all { DRAWABLE } else { READABLE });
        for one in &mut graph.boxes {
            one.workloads = workloads.get(&one.place.id).copied().unwrap_or(0);
            one.serves = traffic.served.by(&one.place.id, now);
        }
        graph
    }

    fn of(strands: &[Strand], budget: Budget) -> Self {
        let (kept_places, kept_lines) = choose(strands, budget);
        let new_box = |place: &Place| Tile {
            place: place.clone(),
            tally: Tally::default(),
            serves: Vec::new(),
            refused: 0,
            workloads: 0,
            hidden: 0,
        };
        let mut boxes: BTreeMap<_, _> = kept_places.iter().map(|place| (&place.id, new_box(place))).collect();
        let mut edges: BTreeMap<_, _> = kept_lines.iter().map(|line| (*line, Tally::default())).collect();
        let (mut folded_places, mut folded_lines) = (BTreeSet::new(), BTreeSet::new());
        for strand in strands {
            for (position, place) in strand.places.iter().enumerate() {
                let Some(one) = boxes.get_mut(&place.id) else {
                    folded_places.insert(&place.id);
                    continue;
                };
                one.tally.add(strand.tally);
                if position + 1 == strand.places.len() {
                    one.refused += strand.tally.drops;
                }
            }
            for line in strand.lines() {
                match edges.get_mut(&line) {
                    Some(tally) => tally.add(strand.tally),
                    None => drop(folded_lines.insert(line)),
                }
            }
        }
        for id in folded_lines.iter().flat_map(|(from, to)| [from, to]) {
            boxes.entry(id).and_modify(|one| one.hidden += 1);
        }
        let edge = |((from, to), tally): (Line, Tally)| Edge { from: from.clone(), to: to.clone(), tally };
        Self {
            boxes: boxes.into_values().collect(),
            edges: edges.into_iter().map(edge).collect(),
            folded: [folded_places.len(), folded_lines.len()],
        }
    }
}

/// Takes whole strands while they fit. No count of flows enters into it, so the map holds still under load.
fn choose<'a>(strands: &'a [Strand], budget: Budget) -> (BTreeSet<&'a Place>, BTreeSet<Line<'a>>) {
    let mut degrees = BTreeMap::<&str, usize>::new();
    for place in strands.iter().flat_map(|strand| &strand.places) {
        *degrees.entry(&place.id).or_default() += 1;
    }
    let mut ranked: Vec<_> = strands.iter().collect();
    ranked.sort_by_cached_key(|strand| {
        let weakest_end = strand.places.iter().map(|place| degrees[&*place.id]).min();
        (strand.tally.drops == 0, Reverse(weakest_end))
    });

    let (mut places, mut lines) = (BTreeSet::new(), BTreeSet::new());
    for strand in ranked {
        let new_places = strand.places.iter().filter(|place| !places.contains(place)).count();
        let new_lines = strand.lines().filter(|line| !lines.contains(line)).count();
        if places.len() + new_places <= budget.boxes && lines.len() + new_lines <= budget.lines {
            places.extend(&strand.places);
            lines.extend(strand.lines());
        }
    }
    (places, lines)
}

/// The namespaces and workloads that have traffic, those with drops first.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Index {
    pub namespaces: Vec<Entry>,
    pub workloads: Vec<Entry>,
    pub workload_count: usize,
}

#[derive(Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub place: Place,
    pub drops: u64,
}

impl Index {
    pub fn new(traffic: &Traffic, scope: &Scope) -> Self {
        let (mut namespaces, mut workloads) = (BTreeMap::new(), BTreeMap::new());
        for (link, tally) in traffic.links.iter() {
            let inside = link.path.places().filter(|place| !place.namespace.is_empty());
            for (name, place) in
                inside.clone().map(|place| (&place.namespace, place)).collect::<BTreeMap<_, _>>()
            {
                namespaces.entry(name).or_insert_with(|| Entry { place: place.region(), drops: 0 }).drops +=
                    tally.drops;
            }
            for place in inside.filter(|place| place.kind == Kind::Workload).collect::<BTreeSet<_>>() {
                *workloads.entry(place).or_default() += tally.drops;
            }
        }
        let find = scope.find.trim().to_lowercase();
        workloads.retain(|place, _| {
            ["", &place.namespace].contains(&&*scope.namespace)
                && format!("{}/{}", place.namespace, place.name).contains(&find)
        });
        Self {
            namespaces: listed(namespaces.into_values()),
            workload_count: workloads.len(),
            workloads: listed(
                workloads.into_iter().map(|(place, drops)| Entry { place: place.clone(), drops }),
            ),
        }
    }
}

fn listed(entries: impl Iterator<Item = Entry>) -> Vec<Entry> {
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|entry| entry.drops == 0);
    entries.truncate(MOST_LISTED);
    entries
}
