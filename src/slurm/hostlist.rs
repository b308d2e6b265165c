//! Slurm's lists of names: `gpu[01-04,07],dgx1`.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};

use super::text::split_outside_brackets;

const MAX_NAMES: usize = 200_000;

/// Returns every name in the list. The order and the zero padding are kept.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let malformed =
        || anyhow!("{list:?} is not a list of names: write one such as gpu[01-04,07],dgx1");
    let mut all = Vec::new();
    for mut rest in split_outside_brackets(list) {
        let mut names = vec![String::new()];
        while let Some((prefix, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']').ok_or_else(malformed)?;
            let mut longer = Vec::new();
            for name in &names {
                for range in ranges.split(',') {
                    let (first, last) = range.split_once('-').unwrap_or((range, range));
                    let [from, to] = [first, last].map(|number| number.parse::<u32>().ok());
                    let (from, to) =
                        from.zip(to).filter(|(from, to)| from <= to).ok_or_else(malformed)?;
                    let count = all.len() + longer.len() + (to - from) as usize;
                    ensure!(
                        count < MAX_NAMES,
                        "{list:?} has more than {MAX_NAMES} names: give a shorter range"
                    );
                    let width = first.len();
                    longer.extend((from..=to).map(|n| format!("{name}{prefix}{n:0width$}")));
                }
            }
            names = longer;
            rest = after;
        }
        if rest.contains(']') {
            return Err(malformed());
        }
        all.extend(names.into_iter().map(|name| name + rest));
    }
    Ok(all)
}

pub fn contains(list: &str, name: &str) -> bool {
    expand(list).is_ok_and(|names| names.iter().any(|listed| listed == name))
}

/// Sorts the names, and writes them as a list with ranges.
pub fn compress(names: &[String]) -> String {
    let mut groups: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for name in names {
        let (prefix, digits) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        if digits.parse::<u32>().is_ok() {
            groups.entry(prefix).or_default().push(digits);
        } else {
            groups.entry(name).or_default().push("");
        }
    }
    let mut parts = Vec::new();
    for (prefix, mut numbers) in groups {
        numbers.sort_by_key(|digits| (digits.len(), *digits));
        numbers.dedup();
        // A name without a number, such as `n` beside `n1`, cannot go into the brackets.
        if numbers.len() > 1 && numbers[0].is_empty() {
            parts.push(prefix.to_owned() + numbers.remove(0));
        }
        parts.push(match numbers[..] {
            [only] => format!("{prefix}{only}"),
            _ => format!("{prefix}[{}]", ranges(&numbers)),
        });
    }
    parts.join(",")
}

/// Writes sorted numbers as ranges, such as `0-2,5`.
pub fn ranges(numbers: &[impl AsRef<str>]) -> String {
    let follows =
        |a: &str, b: &str| a.parse::<u64>().is_ok_and(|n| format!("{:01$}", n + 1, a.len()) == b);
    let runs = numbers.chunk_by(|a, b| follows(a.as_ref(), b.as_ref())).map(|run| match run {
        [first, .., last] => format!("{}-{}", first.as_ref(), last.as_ref()),
        _ => run.iter().map(AsRef::as_ref).collect(),
    });
    runs.collect::<Vec<String>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_keep_their_padding_and_order() {
        for (list, names) in [
            ("b04-[09-10]", "b04-09 b04-10"),
            ("gpu[9-10]", "gpu9 gpu10"),
            ("n[098-101]", "n098 n099 n100 n101"),
            ("a,g[001,003-004]", "a g001 g003 g004"),
            ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
            ("n,n1", "n n1"),
            ("", ""),
        ] {
            let expanded = expand(list).unwrap();
            assert_eq!(expanded.join(" "), names);
            assert_eq!(expand(&compress(&expanded)).unwrap(), expanded);
        }
        assert_eq!(
            expand("/dev/nvidia[6,0-1]").unwrap(),
            ["/dev/nvidia6", "/dev/nvidia0", "/dev/nvidia1"]
        );
        assert_eq!(compress(&expand("g10,g9,dgx1,g12").unwrap()), "dgx1,g[9-10,12]");
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in ["n[1-", "n[3-1]", "n[a]", "n1]", "n[0-4000000000]", "n[1-999][1-999][1-999]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
