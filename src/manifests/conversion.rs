//! Converts manifests to v1, and validates the result.

use serde_json::Value;

use super::{Document, Error, read_object};
use crate::api::convert::{ConversionResult, convert_manifests};
use crate::api::{Ec2NodeClass, NodePool};

/// Buffers objects to convert them together, since a pool's kubelet settings move to its class.
#[derive(Default)]
pub struct Converter(Vec<Value>);

impl Converter {
    /// An object is first converted alone, so that an error can still point into its file.
    pub fn add_document(&mut self, document: &Document) -> Result<(), Error> {
        let mut object: Value = document.parse()?;
        (object["apiVersion"], object["kind"]) = (document.api_version.into(), document.kind.into());
        let converted_alone =
            convert_manifests(vec![object.clone()]).map_err(|cause| document.build_field_error(&["spec"], cause))?;
        let check = |converted: &Document| match (converted.group(), converted.kind) {
            ("karpenter.sh", "NodePool") => converted.parse_strictly::<NodePool>().map(drop),
            ("karpenter.k8s.aws", "EC2NodeClass") => converted.parse_strictly::<Ec2NodeClass>().map(drop),
            _ => Ok(()),
        };
        visit_objects(&converted_alone.objects, check).map_err(|error| match error {
            Error::Invalid { cause, .. } => {
                document.build_field_error(&["spec"], cause.split_once(": ").map_or(&*cause, |parts| parts.1))
            }
            other => other,
        })?;
        self.0.push(object);
        Ok(())
    }

    pub fn finish(self) -> ConversionResult {
        // Conversion errors concern single objects, and `add_document` has already converted each.
        convert_manifests(self.0).unwrap_or_default()
    }
}

pub(super) fn visit_objects(
    objects: &[Value],
    mut visit: impl FnMut(&Document) -> Result<(), Error>,
) -> Result<(), Error> {
    objects.iter().try_for_each(|object| {
        let [api_version, kind] = ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap_or_default());
        read_object(api_version, kind, &object.to_string(), &mut visit)
    })
}
