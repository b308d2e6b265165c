//! The JSON messages that sgpu's programs exchange. Different releases must understand each other,
//! so each version only ever gains fields, and a reader ignores a field that it does not know.

pub mod v1;
