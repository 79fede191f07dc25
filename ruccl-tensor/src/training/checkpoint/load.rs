//! Reading a checkpoint. Each rank reads only its own pieces, straight from the file.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use ruccl_core::backend::Description;
use ruccl_core::{Communicator, Error, InProcessDevice, ReduceOp, Result};

use super::Stored;
use super::header::{Header, VERSION, invalid};
use crate::step::all_or_none;
use crate::training::{Arithmetic, Groups};
use crate::{TensorCall, TensorType};

/// At how many places ranks compare the file, to see that they read the same one.
const SAMPLES: u64 = 64;

/// What a file must hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// A checkpoint of exactly the ranks' tensors, in their types.
    Checkpoint,
    /// Any safetensors file that has the ranks' tensors. Floats may be of another type.
    Weights,
}

/// Reads the file's values for each of `pieces`, in the file's types. It fails on all ranks or on none.
pub fn load<F: Arithmetic, D: InProcessDevice>(
    (groups, call): (&Groups<D>, &TensorCall<F, D>),
    (path, contents): (&Path, Contents),
    pieces: &[Stored<F::Tensor>],
) -> Result<Vec<F::Tensor>> {
    let comm = &call.on(groups.all.with_label("checkpoint")).attributed();
    let explain = |error: Error| error.context(format!("cannot load {}", path.display()));
    let read = open(path, contents).and_then(|(mut file, header)| {
        let values = pieces.iter().map(|it| read_piece::<F>(&mut file, &header, it, contents));
        Ok((values.collect::<Result<Vec<_>>>()?, sample(&mut file).map_err(Error::other)?, header))
    });
    let (values, sample, header) = all_or_none(comm, read.map_err(explain))?;

    let names = header.names();
    let mut is_wanted = vec![false; names.len()];
    pieces
        .iter()
        .filter_map(|it| names.binary_search(&it.name).ok())
        .for_each(|at| is_wanted[at] = true);
    let description = Description::new(format!("{path:?}")).with("contents of the file", sample);
    comm.with_description(description).all_reduce(&mut is_wanted, ReduceOp::BitOr)?;
    match names.iter().zip(is_wanted).find(|it| !it.1 && contents == Contents::Checkpoint) {
        Some((name, _)) => {
            Err(explain(invalid(format!("it has {name:?}, which this model or optimiser lacks"))))
        }
        None => Ok(values),
    }
}

fn open(path: &Path, contents: Contents) -> Result<(File, Header)> {
    // Opening a pipe would wait for a writer.
    if !path.metadata().map_err(Error::other)?.is_file() {
        return Err(invalid("it is not a file"));
    }
    let mut file = File::open(path).map_err(Error::other)?;
    let header = Header::read(&mut file)?;
    match header.version() {
        None if contents == Contents::Checkpoint => {
            Err(invalid("it is a safetensors file, but not a checkpoint; use `load_weights`"))
        }
        Some(other) if other != VERSION => Err(invalid(format!(
            "its format has the version {other:?}, and this ruccl reads {VERSION}"
        ))),
        _ => Ok((file, header)),
    }
}

fn read_piece<F: Arithmetic>(
    file: &mut File,
    header: &Header,
    Stored { name, tensor: due, piece, values, .. }: &Stored<F::Tensor>,
    contents: Contents,
) -> Result<F::Tensor> {
    let (found, start) = header.find(name).ok_or_else(|| invalid(format!("it has no {name:?}")))?;
    let is_float = |tensor: &TensorType| tensor.element.is_ok_and(|it| it.is_float());
    let converts = contents == Contents::Weights && is_float(&found) && is_float(due);
    if found.dims != due.dims || found.element != due.element && !converts {
        return Err(invalid(format!("its {name:?} is {found}, and the model's is {due}")));
    }
    let size = found.element()?.size();
    let mut bytes = vec![0; piece.len() * size];
    let mut rest = &mut bytes[..];
    for run in piece.runs() {
        let part = rest.split_off_mut(..run.len() * size).expect("the runs make up the piece");
        let moved = file.seek(SeekFrom::Start(start + (run.start * size) as u64));
        moved.and_then(|_| file.read_exact(part)).map_err(Error::other)?;
    }
    F::from_bytes(&F::device(values), &TensorType { dims: piece.dims(), ..found }, &bytes)
}

/// The file's length, and bytes from all over it. Two checkpoints of one model differ in nearly all of those.
fn sample(file: &mut File) -> std::io::Result<(u64, Vec<u8>)> {
    let (len, mut bytes) = (file.metadata()?.len(), Vec::new());
    for index in 0..SAMPLES {
        file.seek(SeekFrom::Start(len / SAMPLES * index))?;
        file.take(8).read_to_end(&mut bytes)?;
    }
    Ok((len, bytes))
}
