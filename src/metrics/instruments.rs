//! Metrics that can be declared as statics, with the number of their labels checked at compile time.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, prometheus_text};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::{MetricType, counter, gauge, histogram};
use prometheus_client::registry::{Metric, Registry};

/// A summary's quantiles cover `WINDOW`, as in Prometheus' Go client, and at most `MAX_WINDOW_SAMPLES` observations.
const WINDOW: Duration = Duration::from_secs(600);
const MAX_WINDOW_SAMPLES: usize = 4096;

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

type LabelSet = Vec<(&'static str, String)>;
type GaugeFamily = Family<LabelSet, gauge::Gauge<f64, AtomicU64>>;

fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn build_label_set(keys: &[&'static str], values: &[&str]) -> LabelSet {
    keys.iter().zip(values).map(|(key, value)| (*key, value.to_string())).collect()
}

/// A metric family that is registered on first use.
struct LazyFamily<M, const N: usize> {
    name: &'static str,
    help: &'static str,
    keys: [&'static str; N],
    family: OnceLock<M>,
}

impl<M: Metric + Clone, const N: usize> LazyFamily<M, N> {
    const fn new(name: &'static str, help: &'static str, keys: [&'static str; N]) -> Self {
        Self { name, help, keys, family: OnceLock::new() }
    }

    fn get_or_register(&self, make: impl FnOnce() -> M) -> &M {
        self.family.get_or_init(|| {
            let family = make();
            lock_mutex(&REGISTRY).register(self.name, self.help, family.clone());
            family
        })
    }
}

pub struct Counter<const N: usize>(LazyFamily<Family<LabelSet, counter::Counter>, N>);

impl<const N: usize> Counter<N> {
    /// `_total` is added to the name.
    pub const fn new(name: &'static str, help: &'static str, keys: [&'static str; N]) -> Self {
        Self(LazyFamily::new(name, help, keys))
    }

    pub fn inc(&self, values: [&str; N]) {
        self.add(values, 1);
    }

    pub fn add(&self, values: [&str; N], count: usize) {
        self.0
            .get_or_register(Family::default)
            .get_or_create(&build_label_set(&self.0.keys, &values))
            .inc_by(count as u64);
    }
}

/// For values that only a controller knows. Values derived from the state belong in a [`ScrapeRegistry`], where a
/// series cannot outlive its object.
pub struct Gauge<const N: usize>(LazyFamily<GaugeFamily, N>);

impl<const N: usize> Gauge<N> {
    pub const fn new(name: &'static str, help: &'static str, keys: [&'static str; N]) -> Self {
        Self(LazyFamily::new(name, help, keys))
    }

    pub fn set(&self, values: [&str; N], amount: f64) {
        self.0.get_or_register(Family::default).get_or_create(&build_label_set(&self.0.keys, &values)).set(amount);
    }
}

pub struct Histogram<const N: usize>(
    LazyFamily<Family<LabelSet, histogram::Histogram>, N>,
    fn() -> histogram::Histogram,
);

impl<const N: usize> Histogram<N> {
    /// For durations from a millisecond to an hour.
    pub const fn with_short_buckets(name: &'static str, help: &'static str, keys: [&'static str; N]) -> Self {
        const BOUNDS: [f64; 24] = [
            0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0,
            120.0, 150.0, 300.0, 450.0, 600.0, 3600.0,
        ];
        Self(LazyFamily::new(name, help, keys), || histogram::Histogram::new(BOUNDS))
    }

    /// For durations from a second to months.
    pub const fn with_long_buckets(name: &'static str, help: &'static str, keys: [&'static str; N]) -> Self {
        Self(LazyFamily::new(name, help, keys), || {
            histogram::Histogram::new(histogram::exponential_buckets(1.0, 2.0, 24))
        })
    }

    pub fn observe(&self, values: [&str; N], time: Duration) {
        let family = self.0.get_or_register(|| Family::new_with_constructor(self.1));
        family.get_or_create(&build_label_set(&self.0.keys, &values)).observe(time.as_secs_f64());
    }
}

/// Karpenter's dashboards read two summaries, a type that the client library lacks. It has one label at most.
pub struct Summary {
    name: &'static str,
    help: &'static str,
    key: Option<&'static str>,
    series: Mutex<BTreeMap<String, Observations>>,
}

#[derive(Default)]
struct Observations {
    count: u64,
    sum: f64,
    recent: VecDeque<(Instant, f64)>,
}

impl Summary {
    pub const fn new(name: &'static str, help: &'static str, key: Option<&'static str>) -> Self {
        Self { name, help, key, series: Mutex::new(BTreeMap::new()) }
    }

    /// `value` is a Kubernetes name, and so needs no escaping.
    pub fn observe(&self, value: &str, time: Duration) {
        let mut series = lock_mutex(&self.series);
        let observations = series.entry(value.into()).or_default();
        observations.count += 1;
        observations.sum += time.as_secs_f64();
        observations.recent.push_front((Instant::now(), time.as_secs_f64()));
        observations.recent.truncate(MAX_WINDOW_SAMPLES);
    }

    fn encode(&self, out: &mut String) -> fmt::Result {
        let Self { name, help, .. } = self;
        writeln!(out, "# HELP {name} {help}.\n# TYPE {name} summary")?;
        for (value, observations) in lock_mutex(&self.series).iter() {
            let label = self.key.map(|key| format!("{key}={value:?},")).unwrap_or_default();
            let recent = observations.recent.iter().filter(|(observed_at, _)| observed_at.elapsed() < WINDOW);
            let mut sorted: Vec<f64> = recent.map(|(_, seconds)| *seconds).collect();
            sorted.sort_by(f64::total_cmp);
            for quantile in [0.0, 0.5, 0.9, 0.99, 1.0] {
                let rank = (quantile * sorted.len() as f64).ceil() as usize;
                let seconds = sorted.get(rank.saturating_sub(1)).unwrap_or(&f64::NAN);
                writeln!(out, "{name}{{{label}quantile=\"{quantile}\"}} {seconds}")?;
            }
            let label = label.trim_end_matches(',');
            writeln!(
                out,
                "{name}_sum{{{label}}} {}\n{name}_count{{{label}}} {}",
                observations.sum, observations.count
            )?;
        }
        Ok(())
    }
}

/// Gauges that are computed for one scrape and then discarded.
#[derive(Default)]
pub struct ScrapeRegistry(Registry);

/// A large cluster has hundreds of thousands of series, so each keeps only its label values, in one string.
#[derive(Clone, Debug)]
pub struct GaugeSamples {
    keys: Vec<&'static str>,
    series: Arc<Mutex<BTreeMap<Box<str>, f64>>>,
}

impl GaugeSamples {
    /// Amounts for the same labels add up.
    pub fn add(&self, values: &[&str], amount: f64) {
        *lock_mutex(&self.series).entry(values.join("\0").into()).or_default() += amount;
    }
}

impl EncodeMetric for GaugeSamples {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        std::mem::take(&mut *lock_mutex(&self.series)).into_iter().try_for_each(|(values, amount)| {
            let labels = Vec::from_iter(self.keys.iter().copied().zip(values.split('\0')));
            encoder.encode_family(&labels)?.encode_gauge(&amount)
        })
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Gauge
    }
}

impl ScrapeRegistry {
    pub fn register_gauge(&mut self, name: &str, help: &str, keys: &[&'static str]) -> GaugeSamples {
        let samples = GaugeSamples { keys: keys.into(), series: Arc::default() };
        self.0.register(name, help, samples.clone());
        samples
    }

    /// These gauges and every static metric, in Prometheus' text format.
    pub fn encode(self) -> Result<String, fmt::Error> {
        let mut out = String::new();
        prometheus_text::encode(&mut out, &self.0)?;
        prometheus_text::encode(&mut out, &lock_mutex(&REGISTRY))?;
        [&super::NODE_TERMINATION, &super::POD_STARTUP].iter().try_for_each(|summary| summary.encode(&mut out))?;
        Ok(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_reports_the_quantiles_of_its_observations() {
        let (summary, mut out) = (Summary::new("wait", "Waits", Some("pool")), String::new());
        (1..=10).for_each(|seconds| summary.observe("a", Duration::from_secs(seconds)));
        summary.encode(&mut out).unwrap();
        let amounts: Vec<_> = out.lines().skip(2).filter_map(|line| line.split(' ').nth(1)).collect();
        assert_eq!(amounts, ["1", "5", "9", "10", "10", "55", "10"]);
        assert!(out.contains("wait{pool=\"a\",quantile=\"0.5\"} 5\n") && out.contains("wait_count{pool=\"a\"} 10\n"));
    }
}
