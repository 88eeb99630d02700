//! The kinds of object that are watched.

use k8s_openapi::api::{
    apps::v1 as apps, batch::v1 as batch, core::v1 as core, policy::v1 as policy, storage::v1 as storage,
};
use kube::Resource;
use kube::api::ApiResource;

use crate::api::{self, ClassKind};
use crate::cluster;

macro_rules! kinds {
    ($($kind:ident: $object:ty,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Kind {
            $($kind,)*
        }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$kind,)*];

            pub fn resource(self) -> ApiResource {
                match self {
                    $(Self::$kind => ApiResource::erase::<$object>(&()),)*
                }
            }

            /// The watched kind whose `kind` field is `name`.
            pub fn from_name(name: &str) -> Option<Self> {
                $(if <$object as Resource>::kind(&()) == name {
                    return Some(Self::$kind);
                })*
                None
            }
        }
    };
}

kinds! {
    Pool: api::NodePool,
    Claim: api::NodeClaim,
    Class: api::Ec2NodeClass,
    AutoClass: api::AutoNodeClass,
    Overlay: api::NodeOverlay,
    Buffer: api::CapacityBuffer,
    Node: core::Node,
    Pod: core::Pod,
    Namespace: core::Namespace,
    DaemonSet: apps::DaemonSet,
    Deployment: apps::Deployment,
    ReplicaSet: apps::ReplicaSet,
    StatefulSet: apps::StatefulSet,
    Job: batch::Job,
    DisruptionBudget: policy::PodDisruptionBudget,
    VolumeClaim: core::PersistentVolumeClaim,
    Volume: core::PersistentVolume,
    StorageClass: storage::StorageClass,
    CsiNode: storage::CSINode,
    Attachment: storage::VolumeAttachment,
}

impl Kind {
    pub fn from_class_kind(kind: ClassKind) -> Self {
        if kind == ClassKind::Ec2 { Self::Class } else { Self::AutoClass }
    }

    /// Whether Dovetail runs on a cluster that lacks the kind's CRD.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::AutoClass | Self::Overlay | Self::Buffer)
    }

    pub fn to_snapshot_kind(self) -> Option<cluster::ObjectKind> {
        Some(match self {
            Self::Pool => cluster::ObjectKind::NodePool,
            Self::Claim => cluster::ObjectKind::NodeClaim,
            Self::Class => cluster::ObjectKind::NodeClass(ClassKind::Ec2),
            Self::AutoClass => cluster::ObjectKind::NodeClass(ClassKind::AutoMode),
            Self::Node => cluster::ObjectKind::Node,
            Self::Pod => cluster::ObjectKind::Pod,
            Self::Namespace => cluster::ObjectKind::Namespace,
            Self::DaemonSet => cluster::ObjectKind::DaemonSet,
            Self::Deployment => cluster::ObjectKind::Workload("Deployment"),
            Self::ReplicaSet => cluster::ObjectKind::Workload("ReplicaSet"),
            Self::StatefulSet => cluster::ObjectKind::Workload("StatefulSet"),
            Self::Job => cluster::ObjectKind::Workload("Job"),
            Self::DisruptionBudget => cluster::ObjectKind::PodDisruptionBudget,
            Self::VolumeClaim => cluster::ObjectKind::PersistentVolumeClaim,
            Self::Volume => cluster::ObjectKind::PersistentVolume,
            Self::StorageClass => cluster::ObjectKind::StorageClass,
            Self::CsiNode => cluster::ObjectKind::CSINode,
            Self::Overlay | Self::Buffer | Self::Attachment => return None,
        })
    }
}
