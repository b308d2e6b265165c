include!("shared/alias.rs");
