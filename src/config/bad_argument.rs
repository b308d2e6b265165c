//! The error for a wrong flag or argument, which makes the command exit with 2.

/// A mistake in what the user typed, which the argument parser could not see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadArgument(pub String);
