//! Notifications by mail and to a command.
