//! Turns the layout's right-angled routes into curves.
//!
//! Right-angled lines that meet look like a junction, and so like connections that do not exist. Curves that
//! cross can be told apart.

/// Left, top, width and height.
pub type Frame = [f64; 4];

const LOOP_HEIGHT: f64 = 22.0;
/// A line ends with a level stretch of this length.
const ARROW_TIP: f64 = 6.0;

/// Runs level wherever `corners` pass a column of boxes, and bends only in the `gaps` between the columns.
pub fn between(from: &Frame, to: &Frame, corners: &[[f64; 2]], gaps: &[[f64; 2]]) -> String {
    let (start, end, mut gaps) = (middle(from), middle(to), gaps.to_vec());
    let rightwards = start[0] < end[0];
    let sign = if rightwards { 1.0 } else { -1.0 };
    gaps.retain(|[left, _]| (start[0] < *left) == (*left < end[0]));
    if !rightwards {
        gaps = gaps.into_iter().rev().map(|[left, right]| [right, left]).collect();
    }
    let height_at = |x: f64| {
        let passes = |pair: &&[[f64; 2]]| pair[0][0].min(pair[1][0]) <= x && x <= pair[0][0].max(pair[1][0]);
        corners.windows(2).find(passes).map_or(end[1], |pair| pair[0][1])
    };

    let (mut path, mut y) = (format!("M{} {}", start[0] + sign * from[2] / 2.0, start[1]), start[1]);
    for (position, [enter, leave]) in gaps.iter().enumerate() {
        let (leave, next_y) = match gaps.get(position + 1) {
            Some([beyond, _]) => (*leave, height_at((leave + beyond) / 2.0)),
            None => (leave - sign * ARROW_TIP, end[1]),
        };
        let half = (enter + leave) / 2.0;
        path += &format!("H{enter}C{half} {y} {half} {next_y} {leave} {next_y}");
        y = next_y;
    }
    path + &format!("H{}", end[0] - sign * to[2] / 2.0)
}

/// From a box to itself.
pub fn looped(&[left, top, width, _]: &Frame) -> String {
    let (x, peak) = (left + width / 2.0, top - LOOP_HEIGHT);
    format!("M{} {top}C{} {peak} {} {peak} {} {top}", x + 14.0, x + 18.0, x - 18.0, x - 14.0)
}

fn middle(&[left, top, width, height]: &Frame) -> [f64; 2] {
    [left + width / 2.0, top + height / 2.0]
}

/// The stretches of the x axis that lie between boxes, from left to right.
pub fn gaps<'a>(frames: impl Iterator<Item = &'a Frame>) -> Vec<[f64; 2]> {
    let mut spans: Vec<_> = frames.map(|[left, _, width, _]| [*left, left + width]).collect();
    spans.sort_by(|a, b| a[0].total_cmp(&b[0]));
    let (mut gaps, mut covered) = (Vec::new(), spans.first().map_or(0.0, |first| first[1]));
    for [left, right] in spans {
        if left > covered {
            gaps.push([covered, left]);
        }
        covered = covered.max(right);
    }
    gaps
}
