//! GPU time grouped by any number of keys and cut into periods. Reports, bills and budgets are
//! made from it.

use chrono::{Datelike, Days, Months, NaiveDate, Weekday};

use super::accounts::AccountDepth;
use super::query::{GroupBy, Scope};
use super::report::GroupKey;
use super::{Capacity, Millis, Span, UnixMs, Usage, Zone, words};

words! {
    /// A name by which GPU time can be grouped. Groups by time are made with [`CalendarUnit`].
    Dimension {
        User = "user",
        Account = "account",
        Partition = "partition",
        Qos = "qos",
        /// The GPU's type in Slurm's GRES, such as `h100` or `1g.10gb`, in lower case.
        Type = "type",
        Model = "model",
        Node = "node",
        Cluster = "cluster",
    }
}

impl Dimension {
    /// True if the store keeps this name with the owner of GPU time, and not with its node.
    pub fn is_of_owner(self) -> bool {
        !matches!(self, Self::Node | Self::Model | Self::Cluster)
    }
}

impl From<GroupBy> for Dimension {
    fn from(by: GroupBy) -> Self {
        match by {
            GroupBy::User => Self::User,
            GroupBy::Account => Self::Account,
            GroupBy::Partition => Self::Partition,
            GroupBy::Model => Self::Model,
            GroupBy::Node => Self::Node,
        }
    }
}

/// The names that identify a group. A dimension that was not asked for is `Unknown`.
///
/// The user, the account and the QOS are `Others` for jobs that the caller may not see.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels {
    pub user: GroupKey,
    pub account: GroupKey,
    pub partition: GroupKey,
    pub qos: GroupKey,
    pub gpu_type: GroupKey,
    pub model: GroupKey,
    pub node: GroupKey,
    pub cluster: GroupKey,
}

impl GroupKey {
    pub fn name(&self) -> Option<&str> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }
}

impl Default for Labels {
    fn default() -> Self {
        Self::new(&[], |_| GroupKey::Unknown)
    }
}

impl Labels {
    /// Makes the labels that have a value for these dimensions, and for no other.
    pub fn new(by: &[Dimension], mut value: impl FnMut(Dimension) -> GroupKey) -> Self {
        let mut label = |dimension| {
            if by.contains(&dimension) { value(dimension) } else { GroupKey::Unknown }
        };
        Self {
            user: label(Dimension::User),
            account: label(Dimension::Account),
            partition: label(Dimension::Partition),
            qos: label(Dimension::Qos),
            gpu_type: label(Dimension::Type),
            model: label(Dimension::Model),
            node: label(Dimension::Node),
            cluster: label(Dimension::Cluster),
        }
    }

    pub fn get(&self, dimension: Dimension) -> &GroupKey {
        match dimension {
            Dimension::User => &self.user,
            Dimension::Account => &self.account,
            Dimension::Partition => &self.partition,
            Dimension::Qos => &self.qos,
            Dimension::Type => &self.gpu_type,
            Dimension::Model => &self.model,
            Dimension::Node => &self.node,
            Dimension::Cluster => &self.cluster,
        }
    }

    /// Keeps only some dimensions, so that rows can be added up to larger groups.
    pub fn only(&self, by: &[Dimension]) -> Self {
        Self::new(by, |dimension| self.get(dimension).clone())
    }
}

words! {
    /// A period of the local calendar. A week is an ISO week, which begins on Monday.
    CalendarUnit {
        Day = "day",
        Week = "week",
        Month = "month",
    }
}

impl CalendarUnit {
    /// Returns the day, week or month that contains a moment.
    pub fn containing(self, at: UnixMs, zone: Zone) -> Span {
        let day = zone.date(at);
        match self {
            Self::Day => zone.days(day, 1),
            Self::Week => zone.days(day.week(Weekday::Mon).first_day(), 7),
            Self::Month => {
                let first = day - Days::new(day.day0().into());
                let next = first.checked_add_months(Months::new(1)).unwrap_or(NaiveDate::MAX);
                zone.days(first, (next - first).num_days().unsigned_abs())
            }
        }
    }

    /// Returns the moments inside a span at which a new day, week or month begins. The span must
    /// have an end.
    pub fn boundaries(self, span: Span, zone: Zone) -> impl Iterator<Item = UnixMs> {
        // Where clocks go back over midnight, the end of a day can lie before a moment of that day.
        let next = move |at: &UnixMs| {
            let end = |at: UnixMs| self.containing(at, zone).end;
            [end(*at), end(*at + Millis::DAY)].into_iter().find(|end| end > at)
        };
        std::iter::successors(next(&span.start), next).take_while(move |at| *at < span.end)
    }

    /// Names the period that contains a moment: `2026-03-01`, `2026-W09` or `2026-03`.
    pub fn name(self, at: UnixMs, zone: Zone) -> String {
        let pattern = match self {
            Self::Day => "%Y-%m-%d",
            Self::Week => "%G-W%V",
            Self::Month => "%Y-%m",
        };
        zone.date(at).format(pattern).to_string()
    }
}

/// One key of `sgpu report --by`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupingKey {
    Name(Dimension),
    Time(CalendarUnit),
}

impl GroupingKey {
    pub fn all() -> impl Iterator<Item = Self> {
        let names = Dimension::ALL.iter().copied().map(Self::Name);
        names.chain(CalendarUnit::ALL.iter().copied().map(Self::Time))
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Name(dimension) => dimension.word(),
            Self::Time(unit) => unit.word(),
        }
    }
}

/// The keys of a table of groups, in the order of its columns. There is at least one, and at most
/// one of them is a unit of time.
#[derive(Clone, Debug, PartialEq)]
pub struct Grouping(Vec<GroupingKey>);

#[derive(Debug, thiserror::Error)]
#[error("--by needs at least one key, and takes only one of day, week and month")]
pub struct BadGrouping;

impl Grouping {
    /// A key that is repeated counts once.
    pub fn new(keys: &[GroupingKey]) -> Result<Self, BadGrouping> {
        let mut distinct = Vec::new();
        for key in keys {
            if !distinct.contains(key) {
                distinct.push(*key);
            }
        }
        let units = distinct.iter().filter(|key| matches!(key, GroupingKey::Time(_))).count();
        if distinct.is_empty() || units > 1 { Err(BadGrouping) } else { Ok(Self(distinct)) }
    }

    pub fn keys(&self) -> &[GroupingKey] {
        &self.0
    }

    pub fn dimensions(&self) -> Vec<Dimension> {
        let dimension = |key: &GroupingKey| match key {
            GroupingKey::Name(dimension) => Some(*dimension),
            GroupingKey::Time(_) => None,
        };
        self.0.iter().filter_map(dimension).collect()
    }

    pub fn calendar_unit(&self) -> Option<CalendarUnit> {
        self.0.iter().find_map(|key| match key {
            GroupingKey::Time(unit) => Some(*unit),
            GroupingKey::Name(_) => None,
        })
    }

    pub fn to_text(&self, separator: &str) -> String {
        self.0.iter().map(|key| key.word()).collect::<Vec<&str>>().join(separator)
    }
}

/// The query for a [`Breakdown`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BreakdownQuery {
    pub window: Span,
    pub scope: Scope,
    /// If this is not empty, only jobs with one of these qualities of service count.
    pub qos: Vec<String>,
    pub by: Vec<Dimension>,
    /// The moments at which the window is cut into periods, in any order. Those outside the window
    /// are ignored.
    pub cuts: Vec<UnixMs>,
    /// If this is set, each row also names the account at this depth that its own is under. The
    /// rows are then by cluster too, since each cluster has its own tree.
    pub roll_up: Option<AccountDepth>,
}

impl BreakdownQuery {
    /// This allows a cut at each midnight since 1970, for a window that begins then.
    pub const MAX_CUTS: usize = 40_000;

    pub fn new(window: Span, scope: Scope, by: &[Dimension]) -> Self {
        Self { window, scope, by: by.to_vec(), ..Self::default() }
    }

    /// True if the query is about both nodes and jobs. No day cache has both, so it must read every
    /// quarter-hour of its window.
    pub fn needs_ledger(&self) -> bool {
        let needs_node = self.by.contains(&Dimension::Node) || !self.scope.nodes.is_empty();
        let filters_jobs = self.scope.filters_jobs() || !self.qos.is_empty();
        needs_node && (filters_jobs || self.by.iter().any(|by| by.is_of_owner()))
    }
}

/// The GPU time of a window. Its rows add up to all of that time, whatever the grouping.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Breakdown {
    /// The span that the figures cover. It is the window of the query, cut off at the present, and
    /// wider if it was rounded.
    pub window: Span,
    /// True if the window was widened or a cut was moved, because the detail that is needed to cut
    /// there has expired.
    pub rounded: bool,
    /// The periods in order of time, with or without usage. Those before the first record are left
    /// out.
    pub periods: Vec<Period>,
    /// There is one row for each period and each combination of labels that has GPU time.
    pub rows: Vec<BreakdownRow>,
    /// The GPU time that was stored without a type, and has been given that of the same GPUs at
    /// another time. It is 0 unless the query groups by type.
    pub inferred_type: Millis,
    /// The time at which the oldest record begins.
    pub first_record: Option<UnixMs>,
}

impl Breakdown {
    pub fn total(&self) -> Usage {
        self.rows.iter().map(|row| row.usage).sum()
    }
}

/// The part of a window between two cuts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period {
    pub span: Span,
    /// The GPU time that existed. It is None if the query selects only some jobs, or if the period
    /// has imported runs.
    pub capacity: Option<Capacity>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct BreakdownRow {
    /// The span of the row's [`Period`].
    pub period: Span,
    pub labels: Labels,
    /// The answer to [`BreakdownQuery::roll_up`]. It is None if the row's account has no name.
    pub rolled_up_account: Option<String>,
    pub usage: Usage,
}
