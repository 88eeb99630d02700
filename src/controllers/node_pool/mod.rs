//! The status of NodePools and NodeOverlays, and the replicas of static pools.

pub mod overlay_status;
pub mod pool_status;
pub mod static_pools;
