//! Writing a checkpoint.
//!
//! Ranks send their pieces to the first, one at a time. It writes each in its place in a new file, which replaces
//! the old one only when every rank has reported success.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use ruccl_core::backend::Encode;
use ruccl_core::{Comm, Communicator, Error, InProcessDevice, Result};
use tempfile::NamedTempFile;

use super::Stored;
use super::header::{Header, invalid};
use crate::step::all_or_none;
use crate::training::{Groups, Piece};
use crate::{Framework, TensorCall, TensorType};

const WRITER: usize = 0;

/// A piece as it is announced: its tensor's name and type, and its bounds.
type Announcement = ((String, Vec<u64>), Vec<(usize, usize)>);

/// Saves the ranks' `pieces` at `path`, which only the first rank reads. It fails on all ranks or on none, unless
/// a rank is lost. After any failure the file is the old checkpoint or the new one, whole.
///
/// It replaces only a checkpoint or an empty file.
pub fn save<F: Framework, D: InProcessDevice>(
    (groups, call): (&Groups<D>, &TensorCall<F, D>),
    path: &Path,
    pieces: &[Stored<F::Tensor>],
) -> Result<()> {
    let comm = &call.on(groups.all.with_label("checkpoint")).attributed();
    let explain = |error: Error| error.context(format!("cannot save {}", path.display()));
    let own = Vec::from_iter(pieces.iter().filter(|it| it.is_saved));
    let announce = |it: &&Stored<_>| ((it.name.clone(), it.tensor.to_words()), it.piece.bounds());
    let announced =
        comm.gather_vec(&Vec::from_iter(own.iter().map(announce)).to_bytes(), WRITER)?;
    let writer = announced.map(|announced| Writer::create(path, &announced)).transpose();
    let mut writer = all_or_none(comm, writer.map_err(explain))?;

    // A rank that has failed goes on sending or receiving, so that no other is left waiting.
    let mut outcome = Ok(());
    for (index, stored) in own.iter().enumerate() {
        let bytes = F::to_bytes(&stored.values).unwrap_or_else(|error| {
            outcome = Err(error);
            Vec::new()
        });
        match &mut writer {
            Some(writer) => outcome = outcome.and_then(|()| writer.write((WRITER, index), &bytes)),
            None => drop(comm.send(&bytes, WRITER, 0)?),
        }
    }
    if let Some(writer) = &mut writer {
        outcome = writer.receive(comm, outcome)?;
    }
    all_or_none(comm, outcome.map_err(explain))?;
    let committed = writer.map_or(Ok(()), |writer| writer.commit().map_err(Error::other));
    all_or_none(comm, committed.map_err(explain))
}

struct Writer {
    file: NamedTempFile,
    /// Where it goes, which is the target of a symbolic link.
    path: PathBuf,
    /// For each rank and piece, where its tensor starts in the file and the size of an element.
    places: Vec<Vec<(Piece, u64, usize)>>,
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Writer {
    fn create(path: &Path, announced: &[Vec<u8>]) -> Result<Self> {
        check_replaceable(path)?;
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let (mut tensors, mut held, mut pieces) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for bytes in announced {
            let mut of_rank = Vec::new();
            for ((name, words), bounds) in Vec::<Announcement>::decode(&mut &bytes[..])? {
                let tensor = TensorType::from_words(&words);
                let tensor = tensor
                    .ok_or_else(|| invalid(format!("{name:?} has a type that cannot be stored")))?;
                let piece = Piece::from_bounds(&tensor.dims, &bounds);
                *held.entry(name.clone()).or_insert(0) += piece.len();
                of_rank.push((name.clone(), piece));
                tensors.insert(name, tensor);
            }
            pieces.push(of_rank);
        }
        if let Some((name, tensor)) =
            tensors.iter().find(|(name, tensor)| held[*name] != tensor.len())
        {
            return Err(invalid(format!(
                "the ranks hold {} elements of {name:?}, of {tensor}",
                held[name]
            )));
        }
        let header = Header::new(&tensors)?;
        let place = |(name, piece): (String, Piece)| {
            let (tensor, start) = header.find(&name).expect("the header was made of these");
            Ok((piece, start, tensor.element()?.size()))
        };
        let places = pieces.into_iter().map(|pieces| pieces.into_iter().map(place).collect());
        let places = places.collect::<Result<_>>()?;

        // `File::create_new` gives it the permissions of any new file.
        let file = tempfile::Builder::new()
            .suffix(".partial")
            .make_in(folder_of(&path), |it| File::create_new(it));
        let mut file = file.map_err(Error::other)?;
        if let Ok(old) = path.metadata() {
            file.as_file().set_permissions(old.permissions()).map_err(Error::other)?;
        }
        file.as_file_mut().write_all(&header.bytes).map_err(Error::other)?;
        Ok(Self { file, path, places })
    }

    /// Writes the piece number `index` of `rank`.
    fn write(&mut self, (rank, index): (usize, usize), mut bytes: &[u8]) -> Result<()> {
        let ((piece, start, size), file) = (&self.places[rank][index], self.file.as_file_mut());
        if bytes.len() != piece.len() * size {
            return Err(invalid(format!(
                "rank {rank} gave {} bytes for a piece of {:?}",
                bytes.len(),
                piece.dims()
            )));
        }
        let written = piece.runs().try_for_each(|run| {
            file.seek(SeekFrom::Start(start + (run.start * size) as u64))?;
            file.write_all(
                bytes.split_off(..run.len() * size).expect("the length has been checked"),
            )
        });
        written.map_err(Error::other)
    }

    /// Writes the other ranks' pieces, unless the `outcome` so far is a failure, and returns the new outcome.
    fn receive(
        &mut self,
        comm: &Comm<impl InProcessDevice>,
        mut outcome: Result<()>,
    ) -> Result<Result<()>> {
        for rank in WRITER + 1..self.places.len() {
            for index in 0..self.places[rank].len() {
                let bytes = comm.recv_vec::<u8>(rank, 0)?;
                outcome = outcome.and_then(|()| self.write((rank, index), &bytes));
            }
        }
        Ok(outcome.and_then(|()| self.file.as_file().sync_all().map_err(Error::other)))
    }

    fn commit(self) -> io::Result<()> {
        self.file.persist(&self.path)?;
        // Only Unix can open a folder, to make the new name outlast a crash.
        if cfg!(unix) { File::open(folder_of(&self.path))?.sync_all() } else { Ok(()) }
    }
}

fn check_replaceable(path: &Path) -> Result<()> {
    let is_replaceable = match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => true,
        Err(error) => return Err(Error::other(error)),
        Ok(it) if !it.is_file() || it.len() == 0 => it.is_file(),
        Ok(_) => {
            let header = Header::read(&mut File::open(path).map_err(Error::other)?);
            header.is_ok_and(|header| header.version().is_some())
        }
    };
    let problem =
        "something other than a whole checkpoint is there; remove it, or choose another name";
    if is_replaceable { Ok(()) } else { Err(invalid(problem)) }
}
