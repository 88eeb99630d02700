//! The one integration-test binary: linking the AWS SDK is slow.

mod boundaries;
#[cfg(feature = "sandbox")]
mod controller;
mod files;
#[cfg(feature = "sandbox")]
mod harness;
#[cfg(feature = "sandbox")]
mod packaging;
mod planning;
#[cfg(feature = "sandbox")]
mod sandbox;
