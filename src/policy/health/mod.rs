//! The rules that turn hardware readings and events into problems.
