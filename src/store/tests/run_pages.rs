//! Lists of runs that are read a page at a time.

use super::random_past::RandomPast;
use super::*;

on_both!(pages_add_up_to_the_whole_list);

fn pages_add_up_to_the_whole_list(kind: Kind) {
    let past = RandomPast::new(0);
    let server = Server::new(kind);
    let store = past.fill(&server);
    let ids = |runs: &[Run]| runs.iter().map(|run| run.id).collect::<Vec<RunId>>();
    let middle = Span::new(past.span.start + Millis::DAY, past.span.end - Millis::DAY);
    for window in [None, Some(Span::ALWAYS), Some(middle)] {
        let filter = RunFilter { window, ..RunFilter::default() };
        let whole = store.runs(&filter, &Visibility::All).unwrap();
        assert!(whole.len() > 10);
        for size in [1, 4] {
            let mut page = RunFilter { limit: Some(size as u32), ..filter.clone() };
            for expected in whole.chunks(size).chain([&[][..]]) {
                let runs = store.runs(&page, &Visibility::All).unwrap();
                assert_eq!(ids(&runs), ids(expected), "{page:?}");
                page.older_than =
                    runs.last().map(|run| RunCursor { start: run.start.at, id: run.id });
            }
        }
    }
}
