//! The settings under `[health]`.

use std::collections::BTreeMap;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::model::health::XidClass;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HealthSettings {
    /// These replace the classes that sgpu gives to some XIDs.
    #[serde(deserialize_with = "xid_classes")]
    pub xids: BTreeMap<i64, XidClass>,
}

fn xid_classes<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<i64, XidClass>, D::Error> {
    let read = |(key, class): (String, XidClass)| match key.parse::<u32>() {
        Ok(code) => Ok((code.into(), class)),
        Err(_) => Err(D::Error::custom(format!(
            "{key:?} is not an XID: write its number and a class, such as `109 = \"harmless\"`"
        ))),
    };
    BTreeMap::<String, XidClass>::deserialize(input)?.into_iter().map(read).collect()
}
