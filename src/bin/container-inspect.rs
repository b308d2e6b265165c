include!("../alias.rs");
