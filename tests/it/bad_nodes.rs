//! Bad and slow nodes, found from imported jobs.
