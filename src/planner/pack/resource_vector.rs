//! Amounts of resources as short vectors, on which the bin packer's inner loops run.

use std::array::from_fn;
use std::ops::{Add, Mul, Sub};

use crate::api::Resources;

pub const DIMENSION_COUNT: usize = 8;
/// The dimensions after CPU and memory, before the extended resources: pods, storage and volumes.
pub const SLOT_DIMENSIONS: std::ops::Range<usize> = 2..5;
const MIB: f64 = (1 << 20) as f64;

/// Whole numbers, so that sums are exact: millicores, MiB and counts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResourceVector(pub [f32; DIMENSION_COUNT]);

impl ResourceVector {
    pub fn cpu(self) -> f32 {
        self.0[0]
    }

    pub fn zip_with(self, other: Self, merge: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|dimension| merge(self.0[dimension], other.0[dimension])))
    }

    pub fn fits_in(&self, capacity: &Self) -> bool {
        (0..DIMENSION_COUNT).fold(true, |fits, dimension| fits & (self.0[dimension] <= capacity.0[dimension]))
    }

    pub fn count_fitting(self, capacity: Self) -> u32 {
        let times = self.zip_with(capacity, |size, available| if size > 0.0 { available / size } else { f32::MAX });
        times.0.into_iter().fold(f32::MAX, f32::min) as u32
    }

    pub fn dot(self, other: Self) -> f32 {
        let terms = self.zip_with(other, f32::mul).0;
        let [a, b, c, d] = from_fn(|dimension| terms[dimension] + terms[dimension + 4]);
        (a + c) + (b + d)
    }
}

impl Add for ResourceVector {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.zip_with(other, f32::add)
    }
}

impl Sub for ResourceVector {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.zip_with(other, f32::sub)
    }
}

impl Mul<u32> for ResourceVector {
    type Output = Self;
    fn mul(self, count: u32) -> Self {
        Self(self.0.map(|amount| amount * count as f32))
    }
}

/// Maps dimensions to resources. A resource that no pod requests is omitted, so that it does not prevent the pruning of
/// dominated instance types.
#[derive(Clone, Default)]
pub struct Dimensions<'a> {
    storage: bool,
    volumes: bool,
    extended: Vec<&'a str>,
}

impl<'a> Dimensions<'a> {
    /// Returns false if there is no dimension left for one of `requests`.
    pub fn include_requests(&mut self, requests: &'a Resources, volumes: i64) -> bool {
        self.storage |= requests.storage > 0;
        self.volumes |= volumes > 0;
        requests.extended().all(|(name, _)| {
            if !self.extended.contains(&name) && self.extended.len() < DIMENSION_COUNT - SLOT_DIMENSIONS.end {
                self.extended.push(name);
            }
            self.extended.contains(&name)
        })
    }

    pub fn has_volumes(&self) -> bool {
        self.volumes
    }

    pub fn to_request_vector(&self, requests: &Resources, volumes: i64) -> ResourceVector {
        self.to_vector(requests, volumes, f64::ceil)
    }

    pub fn to_capacity_vector(&self, available: &Resources, volumes: i64) -> ResourceVector {
        self.to_vector(available, volumes, f64::floor)
    }

    fn to_vector(&self, amounts: &Resources, volumes: i64, round: fn(f64) -> f64) -> ResourceVector {
        let mib = |bytes: i64| round(bytes as f64 / MIB) as i64;
        let mut size = [amounts.cpu, mib(amounts.memory), amounts.pods, 0, 0, 0, 0, 0];
        size[3] = if self.storage { mib(amounts.storage) } else { 0 };
        size[4] = if self.volumes { volumes } else { 0 };
        for (amount, name) in size[SLOT_DIMENSIONS.end..].iter_mut().zip(&self.extended) {
            *amount = if name.starts_with("hugepages-") { mib(amounts.get(name)) } else { amounts.get(name) };
        }
        ResourceVector(size.map(|amount| amount.max(0) as f32))
    }
}
