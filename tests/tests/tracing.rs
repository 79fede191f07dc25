//! The spans of the `tracing` feature. A subscriber is seen by its whole process, so this has its own.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use ruccl_inprocess::{Comm, Communicator, ReduceOp, Result, World};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// A span's fields, with `open` until it has closed.
type Fields = BTreeMap<&'static str, String>;

#[derive(Default)]
struct Spans(Mutex<Vec<Fields>>);

impl Spans {
    fn edit(&self, id: &Id, change: impl FnOnce(&mut Fields)) {
        change(&mut self.0.lock().unwrap()[id.into_u64() as usize - 1]);
    }

    /// The last span, with those of the fields `names` that it has.
    fn last(&self, names: &str) -> String {
        let fields = self.0.lock().unwrap().last().unwrap().clone();
        let field = |name| Some(format!("{name}={}", fields.get(name)?));
        Vec::from_iter(names.split(' ').filter_map(field)).join(" ")
    }
}

impl Subscriber for Spans {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "ruccl"
    }

    fn new_span(&self, attributes: &Attributes<'_>) -> Id {
        self.0.lock().unwrap().push(Fields::from([("open", "true".to_owned())]));
        let id = Id::from_u64(self.0.lock().unwrap().len() as u64);
        self.record(&id, &Record::new(attributes.values()));
        id
    }

    fn record(&self, id: &Id, values: &Record<'_>) {
        values.record(&mut |field: &Field, value: &dyn Debug| {
            let text = format!("{value:?}").trim_matches('"').to_owned();
            self.edit(id, |fields| drop(fields.insert(field.name(), text)));
        });
    }

    fn try_close(&self, id: Id) -> bool {
        self.edit(&id, |fields| drop(fields.remove("open")));
        true
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// What `program` returns on the last of three ranks, each of which has its own subscriber.
fn traced<T: Send>(program: impl Fn(Comm, &Spans) -> Result<T> + Sync) -> T {
    let results = World::cpu(3).run(|comm| {
        let spans = Arc::new(Spans::default());
        tracing::subscriber::with_default(Arc::clone(&spans), || program(comm, &spans))
    });
    results.unwrap().remove(2)
}

#[test]
fn calls_and_messages_say_who_what_and_how_much() {
    const FIELDS: &str = "method rank group label bytes peer tag phase error open";
    let seen = traced(|comm, spans| {
        let mut seen = Vec::new();
        let mut note = || seen.push(spans.last(FIELDS));
        let pair = comm.split(comm.rank().min(1), 0)?.with_name("pair");
        note();
        let (_, line) = (comm.all_gather(&[0f32; 2], &mut [0.0; 6])?, line!());
        assert_eq!(spans.last("site"), format!("site={}:{line}", file!()));
        note();
        let request = pair.with_label("loss").nonblocking().all_reduce([1f64], ReduceOp::Sum);
        note();
        request.finish()?;
        note();
        match comm.rank() {
            1 => drop(pair.recv(&mut [0u8; 3], 1, 7)?),
            2 => drop(pair.send(&[0u8; 3], 0, 7)?),
            _ => {}
        }
        note();
        comm.broadcast_vec(&[0u8; 5], 0)?;
        note();
        Ok(seen)
    });
    let expected = [
        "method=split rank=2 group=ranks 0-2 bytes=0",
        "method=all_gather rank=2 group=ranks 0-2 bytes=24",
        "method=all_reduce rank=2 group=pair label=loss bytes=8 open=true",
        "method=all_reduce rank=2 group=pair label=loss bytes=8",
        "method=send rank=2 group=pair bytes=3 peer=1 tag=7",
        "method=broadcast_vec rank=2 group=ranks 0-2 bytes=5 phase=1",
    ];
    assert_eq!(seen, expected);
}

#[test]
fn a_call_that_fails_records_its_error() {
    traced(|comm, spans| {
        let check = |error: ruccl_inprocess::Error| {
            assert_eq!(spans.last("error open"), format!("error={error}"));
        };
        let mut own = vec![0u8; comm.rank()];
        check(comm.all_reduce(&mut own, ReduceOp::Sum).unwrap_err());
        check(comm.nonblocking().all_reduce(own, ReduceOp::Sum).finish().unwrap_err());
        check(comm.send(&[0u8], 3, 0).unwrap_err());
        check(comm.check_replicated(&[comm.rank() as u8]).unwrap_err());
        Ok(())
    });
}
