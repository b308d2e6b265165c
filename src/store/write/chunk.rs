//! The stored form of samples.
//!
//! A chunk is a codec byte (0 plain, 1 zstd) and then varints: the number of samples, and for
//! each column its id, its length in bytes and its body. A body is the number of missing values,
//! the distances between their positions, a divisor, and the differences between the values
//! over that divisor, in zigzag form. A column with no value is left out, and a reader skips an
//! id that it does not know. An id fixes its meaning and unit for good.

use anyhow::{Context, Result, bail, ensure};
use integer_encoding::{VarInt, VarIntReader};

use crate::model::{
    Celsius, Mean, Metric, MetricUnit, Mib, Millis, Sample, Span, TRAFFIC_BITS, UnixMs,
};

const PLAIN: u8 = 0;
const ZSTD: u8 = 1;
const MAX_SAMPLES: usize = 100_000;
const MAX_BYTES: usize = 16 << 20;

// These are the ids of the columns.
/// A sample's start minus the end of the sample before. The first sample counts from 0.
const GAP: usize = 0;
const LENGTH: usize = 1;
const ZERO: usize = 2;
const GAUGE: usize = 3;
const MEMORY: usize = 4;
const TEMPERATURE: usize = 5;
const ENERGY_GAUGE: usize = 6;
const JOB_WITHOUT_GPUS: usize = 15;
/// From this id on, each metric has two columns: its mean, and the time for which it is unknown.
const METRICS: usize = 16;
const COLUMNS: usize = METRICS + 2 * Metric::ALL.len();

type Columns = [Vec<Option<i64>>; COLUMNS];

const NO_COLUMNS: Columns = [const { Vec::new() }; COLUMNS];

fn push(out: &mut Vec<u8>, number: impl VarInt) {
    let mut bytes = [0; 10];
    let length = number.encode_var(&mut bytes);
    out.extend_from_slice(&bytes[..length]);
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Each doubling of a rate of traffic has this many possible values.
const RATES_PER_DOUBLING: i64 = 1 << (TRAFFIC_BITS - 1);

/// Two kinds of mean are stored in a form that changes less from one sample to the next. A rate of
/// traffic is stored as its position among the values that [`MetricUnit::round`] can give. FLOP
/// utilization is stored as its difference from tensor activity, which it follows.
fn to_stored(metric: Metric, value: i64, sample: &Sample) -> i64 {
    if metric == Metric::Flops {
        value.wrapping_sub(sample.means[Metric::Tensor].map_or(0, |mean| mean.value))
    } else if metric.spec().unit == MetricUnit::Traffic && value >= 1 << TRAFFIC_BITS {
        let doublings = value.ilog2() + 1 - TRAFFIC_BITS;
        i64::from(doublings) * RATES_PER_DOUBLING + (value >> doublings)
    } else {
        value
    }
}

/// `sample` must already have the means of the metrics before this one.
fn from_stored(metric: Metric, stored: i64, sample: &Sample) -> i64 {
    if metric == Metric::Flops {
        stored.wrapping_add(sample.means[Metric::Tensor].map_or(0, |mean| mean.value))
    } else if metric.spec().unit == MetricUnit::Traffic && stored >= 1 << TRAFFIC_BITS {
        // Only a damaged chunk reaches this limit.
        let doublings = (stored / RATES_PER_DOUBLING - 1).min(32);
        (RATES_PER_DOUBLING + stored % RATES_PER_DOUBLING) << doublings
    } else {
        stored
    }
}

pub fn encode(samples: &[Sample]) -> Result<Vec<u8>> {
    let mut columns = NO_COLUMNS;
    let mut last_end = UnixMs::EPOCH;
    for sample in samples {
        let length = sample.span.len();
        columns[GAP].push(Some((sample.span.start - last_end).0));
        columns[LENGTH].push(Some(length.0));
        columns[ZERO].push(Some(sample.zero.0));
        columns[GAUGE].push(Some(sample.gauge.0));
        columns[ENERGY_GAUGE].push(Some(sample.energy_gauge.0));
        columns[MEMORY].push(sample.peaks.memory.map(|mib| mib.0));
        columns[TEMPERATURE].push(sample.peaks.temperature.map(|degrees| degrees.0));
        columns[JOB_WITHOUT_GPUS].push(Some(sample.has_job_without_gpus.into()));
        for (nth, mean) in sample.means.0.iter().enumerate() {
            let stored = mean.map(|mean| to_stored(Metric::ALL[nth], mean.value, sample));
            columns[METRICS + 2 * nth].push(stored);
            columns[METRICS + 2 * nth + 1]
                .push(Some(mean.map_or(0, |mean| (length - mean.over).0)));
        }
        last_end = sample.span.end;
    }
    let mut plain = Vec::new();
    push(&mut plain, samples.len());
    for (id, column) in
        columns.iter().enumerate().filter(|(id, column)| must_be_stored(*id, column))
    {
        let body = encode_column(column);
        push(&mut plain, id);
        push(&mut plain, body.len());
        plain.extend(body);
    }
    Ok(match samples {
        [_] => [&[PLAIN], &plain[..]].concat(),
        _ => [&[ZSTD], &zstd::bulk::compress(&plain, 3)?[..]].concat(),
    })
}

/// A column is left out if it has no value. A column of times or flags is also left out if all its values
/// are zero, since a missing time is read as zero.
fn must_be_stored(id: usize, column: &[Option<i64>]) -> bool {
    let is_time = id < MEMORY || id == ENERGY_GAUGE || (id >= METRICS && id % 2 == 1);
    let is_zero_by_default = is_time || id == JOB_WITHOUT_GPUS;
    column.iter().flatten().any(|value| !is_zero_by_default || *value != 0)
}

fn encode_column(column: &[Option<i64>]) -> Vec<u8> {
    let mut body = Vec::new();
    let missing: Vec<usize> = (0..column.len()).filter(|at| column[*at].is_none()).collect();
    push(&mut body, missing.len());
    let mut last = 0;
    for at in missing {
        push(&mut body, at - last);
        last = at;
    }
    let divisor = column
        .iter()
        .flatten()
        .fold(0, |divisor, value| gcd(divisor, value.unsigned_abs()))
        .max(1)
        .cast_signed();
    push(&mut body, divisor);
    let mut last: i64 = 0;
    for value in column.iter().flatten().map(|value| value / divisor) {
        push(&mut body, value.wrapping_sub(last));
        last = value;
    }
    body
}

pub fn decode(chunk: &[u8]) -> Result<Vec<Sample>> {
    let plain = match chunk.split_first() {
        Some((&PLAIN, plain)) => plain.to_vec(),
        Some((&ZSTD, frame)) => {
            let size = zstd::zstd_safe::get_frame_content_size(frame)
                .ok()
                .flatten()
                .context("no zstd frame")?;
            zstd::bulk::decompress(frame, MAX_BYTES.min(size as usize))?
        }
        _ => bail!("unknown codec"),
    };
    let mut input = &plain[..];
    let count: usize = input.read_varint()?;
    ensure!(count <= MAX_SAMPLES, "{count} samples are too many");
    let mut columns = NO_COLUMNS;
    while !input.is_empty() {
        let id: usize = input.read_varint()?;
        let length: usize = input.read_varint()?;
        let body = input.split_off(..length).context("a column is cut short")?;
        if let Some(column) = columns.get_mut(id) {
            *column = decode_column(body, count)?;
        }
    }

    let mut last_end = UnixMs::EPOCH;
    let sample = |at: usize| {
        let value = |id: usize| columns[id].get(at).copied().flatten();
        let time = |id: usize| value(id).map_or(Millis::ZERO, Millis);
        let start = last_end + time(GAP);
        last_end = start + time(LENGTH);
        let mut sample = Sample {
            span: Span::new(start, last_end),
            zero: time(ZERO),
            gauge: time(GAUGE),
            energy_gauge: time(ENERGY_GAUGE),
            has_job_without_gpus: value(JOB_WITHOUT_GPUS) == Some(1),
            ..Sample::default()
        };
        sample.peaks.memory = value(MEMORY).map(Mib);
        sample.peaks.temperature = value(TEMPERATURE).map(Celsius);
        for (nth, &metric) in Metric::ALL.iter().enumerate() {
            sample.means[metric] = value(METRICS + 2 * nth).map(|stored| Mean {
                value: from_stored(metric, stored, &sample),
                over: time(LENGTH) - time(METRICS + 2 * nth + 1),
            });
        }
        sample
    };
    Ok((0..count).map(sample).collect())
}

fn decode_column(mut body: &[u8], count: usize) -> Result<Vec<Option<i64>>> {
    let mut column = vec![Some(0); count];
    let mut at: usize = 0;
    for _ in 0..body.read_varint::<usize>()? {
        at = at.saturating_add(body.read_varint()?);
        *column.get_mut(at).context("a missing value lies outside its column")? = None;
    }
    let divisor: i64 = body.read_varint()?;
    let mut last: i64 = 0;
    for value in column.iter_mut().flatten() {
        last = last.wrapping_add(body.read_varint()?);
        *value = last.wrapping_mul(divisor);
    }
    Ok(column)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::model::{Peaks, PerMetric};

    fn samples() -> impl Strategy<Value = Vec<Sample>> {
        let mean = prop::option::of(
            (1..10_000i64, 0..2_000_000i64)
                .prop_map(|(over, value)| Mean { over: Millis(over), value }),
        );
        let peaks = (prop::option::of(0..80_000i64), prop::option::of(-5..100i64));
        let one = (0..3i64, 1..10_000i64, 0..2i64, prop::array::uniform(mean), peaks);
        prop::collection::vec(one, 0..20).prop_map(|all| {
            let mut end = UnixMs(1_800_000_000_000);
            let sample = |(gap, length, zero, means, (memory, degrees)): (
                _,
                _,
                _,
                _,
                (Option<i64>, Option<i64>),
            )| {
                let start = end + Millis(gap);
                end = start + Millis(length);
                let peaks = Peaks { memory: memory.map(Mib), temperature: degrees.map(Celsius) };
                let mut means: PerMetric<Option<Mean>> = PerMetric(means);
                for &metric in Metric::ALL {
                    if let Some(mean) = &mut means[metric] {
                        mean.value = metric.spec().unit.round(mean.value as f64);
                    }
                }
                Sample {
                    span: Span::new(start, end),
                    means,
                    has_job_without_gpus: gap == 1,
                    zero: Millis(zero),
                    gauge: Millis(gap),
                    energy_gauge: Millis(zero),
                    peaks,
                }
            };
            all.into_iter().map(sample).collect()
        })
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn samples_come_back_as_they_went_in(samples in samples()) {
            let chunk = encode(&samples).unwrap();
            prop_assert_eq!(decode(&chunk).unwrap(), samples.clone());
            prop_assert!(decode(&chunk[..chunk.len() - 1]).is_err());
        }
    }

    #[test]
    fn damage_is_an_error_and_no_panic() {
        let sample = Sample {
            span: Span::new(UnixMs(5), UnixMs(15)),
            means: PerMetric([Some(Mean { over: Millis(7), value: 700 }); Metric::ALL.len()]),
            ..Sample::default()
        };
        crate::fuzz::mutate(
            &[encode(&[sample]).unwrap(), encode(&[sample; 9]).unwrap()],
            |bytes| drop(decode(bytes)),
        );
    }

    #[test]
    fn a_later_releases_column_is_skipped() {
        // One sample from 5 to 15 ms at 70%, and a column 99.
        let chunk = [PLAIN, 1, 0, 3, 0, 10, 2, 1, 3, 0, 20, 2, 99, 2, 7, 7, 16, 3, 0, 100, 28];
        let sample = decode(&chunk).unwrap()[0];
        assert_eq!(sample.span, Span::new(UnixMs(5), UnixMs(15)));
        assert_eq!(sample.means[Metric::Utilization], Some(Mean { over: Millis(10), value: 700 }));
        assert_eq!(sample.means[Metric::Power], None);
    }
}
