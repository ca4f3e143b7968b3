//! Where the boxes and lines go.

use std::collections::VecDeque;
use std::sync::Arc;

use graphlay::{EdgeRoute, Effort, GraphBuilder, LayoutOptions, Placement, Point, PortSides, Size};
use serde::Serialize;
use tokio::sync::Mutex;

use crate::curves::{self, Frame};
use crate::map::{Graph, READABLE};
use crate::place::Kind;

/// Enough for a few open pages.
const REMEMBERED: usize = 8;
/// Every box is given this height, so that a Service lines up with its workload.
const ROW: f64 = 44.0;

/// In CSS pixels, and in the order of the graph's boxes and edges.
#[derive(Default, Serialize)]
pub struct Drawing {
    pub width: f64,
    pub height: f64,
    pub frames: Vec<Frame>,
    /// As SVG's path data.
    pub paths: Vec<String>,
}

/// All that a drawing depends on.
#[derive(Clone, PartialEq)]
pub struct Shape {
    sizes: Vec<Size>,
    lines: Vec<(usize, usize)>,
}

/// The latest drawings. Most of the time only the counts on a map change.
#[derive(Default)]
pub struct Layouts(Mutex<VecDeque<(Shape, Arc<Drawing>)>>);

impl Layouts {
    /// One at a time, and off the thread that takes in the flows.
    pub async fn draw(&self, graph: &Graph) -> anyhow::Result<Arc<Drawing>> {
        let (shape, mut latest) = (Shape::of(graph), self.0.lock().await);
        let known = latest.iter().position(|(other, _)| *other == shape).and_then(|at| latest.remove(at));
        let (shape, drawing) = match known {
            Some(known) => known,
            None => {
                tokio::task::spawn_blocking(|| shape.draw().map(|drawing| (shape, Arc::new(drawing))))
                    .await??
            }
        };
        latest.truncate(REMEMBERED - 1);
        latest.push_front((shape, drawing.clone()));
        Ok(drawing)
    }
}

impl Shape {
    pub fn of(graph: &Graph) -> Self {
        let size = |kind, name: &str| {
            let text = text_width(name);
            match kind {
                Kind::Service => Size::new((42.0 + 0.9 * text).clamp(72.0, 180.0), 26.0),
                Kind::Namespace => Size::new((56.0 + text).clamp(148.0, 220.0), ROW),
                _ => Size::new((56.0 + text).clamp(124.0, 220.0), ROW),
            }
        };
        let position = |id| graph.boxes.binary_search_by_key(&id, |tile| &tile.place.id).unwrap_or_default();
        Self {
            sizes: graph.boxes.iter().map(|tile| size(tile.place.kind, &tile.place.name)).collect(),
            lines: graph.edges.iter().map(|edge| (position(&edge.from), position(&edge.to))).collect(),
        }
    }

    pub fn draw(&self) -> anyhow::Result<Drawing> {
        let mut builder = GraphBuilder::new();
        let boxes: Vec<_> =
            self.sizes.iter().map(|size| builder.add_box(Size::new(size.width, ROW))).collect();
        for &(from, to) in &self.lines {
            builder.connect(boxes[from], boxes[to]);
        }
        let mut options = LayoutOptions::layered_default();
        options.spacing.layer_gap = 44.0;
        options.spacing.node_gap = 20.0;
        options.spacing.dummy_gap = 12.0;
        options.routing.port_sides = PortSides::FacingOnly;
        options.routing.lane_gap = 12.0;
        if boxes.len() > READABLE.boxes {
            options.effort = Effort::Fast;
        }
        let layout = graphlay::layout(&builder.build(), &options)?;

        let origin = layout.bounds.min;
        let point = |point: &Point| [(point.x - origin.x).round(), (point.y - origin.y).round()];
        let frame = |(placement, size): (&Placement, &Size)| {
            let [x, y] = point(&placement.center);
            [x - size.width / 2.0, y - size.height / 2.0, size.width, size.height]
        };
        let frames: Vec<_> = layout.nodes.iter().zip(&self.sizes).map(frame).collect();
        // Boxes without lines stand apart, in no column.
        let joined = self.lines.iter().filter(|(from, to)| from != to);
        let gaps = curves::gaps(joined.flat_map(|&(from, to)| [&frames[from], &frames[to]]));
        let path = |(route, &(from, to)): (&EdgeRoute, &(usize, usize))| match from == to {
            true => curves::looped(&frames[from]),
            false => {
                let corners: Vec<_> = route.points.iter().map(point).collect();
                curves::between(&frames[from], &frames[to], &corners, &gaps)
            }
        };
        let paths = layout.edges.iter().zip(&self.lines).map(path).collect();
        Ok(Drawing { width: layout.bounds.width(), height: layout.bounds.height(), frames, paths })
    }
}

/// A guess, as the font is the browser's choice. A name that is longer is cut short there.
fn text_width(name: &str) -> f64 {
    let width = |letter| match letter {
        'm' | 'w' => 12.5,
        'f' | 'i' | 'j' | 'l' | 'r' | 't' | '.' | '-' | ' ' => 5.5,
        _ => 8.5,
    };
    name.chars().map(width).sum()
}
