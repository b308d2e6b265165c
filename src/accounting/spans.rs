//! Takes spans of time away from another span.

use crate::model::Span;

/// Returns the parts of a span that none of the `covers` has, in order of time. The covers must be
/// sorted by their starts, and may overlap.
pub fn uncovered(span: Span, covers: &[Span]) -> Vec<Span> {
    let mut parts = Vec::new();
    let mut from = span.start;
    for cover in covers.iter().filter(|cover| !cover.within(span).is_empty()) {
        parts.push(Span::new(from, cover.start));
        from = from.max(cover.end);
    }
    parts.push(Span::new(from, span.end));
    parts.retain(|part| !part.is_empty());
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::UnixMs;

    #[test]
    fn what_is_covered_is_taken_away_once() {
        let spans = |bounds: &[(i64, i64)]| -> Vec<Span> {
            bounds.iter().map(|(start, end)| Span::new(UnixMs(*start), UnixMs(*end))).collect()
        };
        for (covers, expected) in [
            (&[][..], &[(10, 20)][..]),
            (&[(0, 10), (20, 30)], &[(10, 20)]),
            (&[(0, 30)], &[]),
            (&[(5, 12), (14, 18), (15, 16)], &[(12, 14), (18, 20)]),
        ] {
            assert_eq!(uncovered(spans(&[(10, 20)])[0], &spans(covers)), spans(expected));
        }
    }
}
