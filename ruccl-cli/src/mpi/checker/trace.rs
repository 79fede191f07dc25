//! Writing the file that `--trace` names.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ruccl_inprocess::testing::Record;
use ruccl_plan::atomic_file;

/// How every trace starts.
const START: &[u8] = br#"{"traceEvents":"#;

/// Writes the whole trace or nothing, and replaces no file but an earlier trace.
pub(super) fn save(path: &Path, record: &Record) -> io::Result<()> {
    atomic_file::write(path, record.chrome_trace().as_bytes(), || {
        let mut start = Vec::new();
        File::open(path)?.take(START.len() as u64).read_to_end(&mut start)?;
        let problem = "this file is not a trace, and is not replaced; choose another name";
        if start == START { Ok(()) } else { Err(io::Error::other(problem)) }
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use ruccl_inprocess::testing::Recorder;
    use ruccl_inprocess::{Communicator, World};

    use super::save;

    #[test]
    fn a_trace_replaces_only_a_trace() {
        let recorder = Recorder::new();
        World::cpu(2).with_recorder(&recorder).run(|comm| comm.barrier()).unwrap();
        let (record, folder) = (recorder.record().unwrap(), tempfile::tempdir().unwrap());
        let path = folder.path().join("trace.json");
        save(&path, &record).unwrap();
        save(&path, &record).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), record.chrome_trace());

        fs::write(&path, "{}").unwrap();
        assert!(save(&path, &record).unwrap_err().to_string().contains("not a trace"));
        assert_eq!(fs::read_to_string(&path).unwrap(), "{}");
    }
}
