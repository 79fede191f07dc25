//! A record in Chrome's trace event format.

use std::fmt::{self, Display, Write};
use std::time::Duration;

use ruccl_core::backend::RankList;

use super::{Record, RecordedCall};

impl Record {
    /// The record as JSON that Perfetto and `chrome://tracing` open, on the clock of this run.
    ///
    /// Each rank is a process. Calls that overlap, such as non-blocking ones, get a track each.
    ///
    /// ```no_run
    /// # fn save(record: &ruccl_inprocess::testing::Record) -> std::io::Result<()> {
    /// std::fs::write("step.json", record.chrome_trace())
    /// # }
    /// ```
    pub fn chrome_trace(&self) -> String {
        let end =
            self.calls.iter().map(|call| call.start + call.duration.unwrap_or_default()).max();
        let mut events = Vec::new();
        for rank in 0..self.world_size() {
            // Viewers take a process or thread numbered 0 for the system's idle task.
            let pid = rank + 1;
            events.push(format!(
                r#"{{"ph":"M","pid":{pid},"name":"process_name","args":{{"name":"rank {rank}"}}}}"#
            ));
            let mut tracks = Tracks::default();
            for call in self.calls_of(rank) {
                let duration = call.duration.unwrap_or(end.unwrap_or_default() - call.start);
                events.push(format!(
                    r#"{{"ph":"X","pid":{pid},"tid":{},"ts":{},"dur":{},"name":{},"args":{{{}}}}}"#,
                    pid + self.world_size() * tracks.book(call.start, duration),
                    Micros(call.start),
                    Micros(duration),
                    Quoted(call.method),
                    arguments(call),
                ));
            }
        }
        format!("{{\"traceEvents\":[\n{}\n]}}\n", events.join(",\n"))
    }
}

/// When each of a rank's tracks is next free. Slices on one track must not overlap.
#[derive(Default)]
struct Tracks(Vec<Duration>);

impl Tracks {
    fn book(&mut self, start: Duration, duration: Duration) -> usize {
        let track = self.0.iter().position(|&free| free <= start).unwrap_or(self.0.len());
        self.0.resize(self.0.len().max(track + 1), Duration::ZERO);
        self.0[track] = start + duration;
        track
    }
}

fn arguments(call: &RecordedCall) -> String {
    let mut json = format!("\"call\":{}", Quoted(call));
    let mut add = |name: &str, value: &dyn Display| {
        let _ = write!(json, ",\"{name}\":{value}");
    };
    add("number", &call.number);
    add("group", &Quoted(RankList(&call.group)));
    call.group_name.iter().for_each(|name| add("group_name", &Quoted(name)));
    call.label.iter().for_each(|label| add("label", &Quoted(label)));
    add("bytes", &call.bytes);
    if let Some(peer) = call.peer {
        add("peer", &peer);
    }
    if let Some(stats) = &call.stats {
        add("algorithm", &Quoted(&stats.algorithm));
        add("transferred_bytes", &stats.transferred_bytes);
        add("inter_node_bytes", &stats.inter_node_bytes);
    }
    if let Some(time) = call.predicted {
        add("predicted_us", &Micros(time));
    }
    if let Some(error) = &call.error {
        add("error", &Quoted(error));
    }
    json
}

struct Micros(Duration);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0.as_micros(), self.0.subsec_nanos() % 1000)
    }
}

/// Any text as a JSON string.
struct Quoted<T>(T);

impl<T: Display> Display for Quoted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for character in self.0.to_string().chars() {
            match character {
                '"' | '\\' => write!(f, "\\{character}"),
                '\0'..' ' => write!(f, "\\u{:04x}", u32::from(character)),
                _ => f.write_char(character),
            }?;
        }
        f.write_char('"')
    }
}
