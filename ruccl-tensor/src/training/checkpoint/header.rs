//! The header of a safetensors file, which says where each tensor lies.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;

use ruccl_core::{ElementType, Error, ErrorKind, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::TensorType;

const VERSION_KEY: &str = "ruccl.checkpoint";
pub(super) const VERSION: &str = "1";

/// The largest header, as in the `safetensors` crate.
const LARGEST: u64 = 100_000_000;

const DTYPES: [(Dtype, ElementType); 15] = [
    (Dtype::BOOL, ElementType::Bool),
    (Dtype::U8, ElementType::U8),
    (Dtype::I8, ElementType::I8),
    (Dtype::U16, ElementType::U16),
    (Dtype::I16, ElementType::I16),
    (Dtype::U32, ElementType::U32),
    (Dtype::I32, ElementType::I32),
    (Dtype::U64, ElementType::U64),
    (Dtype::I64, ElementType::I64),
    (Dtype::F8_E4M3, ElementType::F8E4M3),
    (Dtype::F8_E5M2, ElementType::F8E5M2),
    (Dtype::F16, ElementType::F16),
    (Dtype::BF16, ElementType::Bf16),
    (Dtype::F32, ElementType::F32),
    (Dtype::F64, ElementType::F64),
];

pub(super) struct Header {
    /// As it is in the file, with its length in front.
    pub(super) bytes: Vec<u8>,
    metadata: Metadata,
}

pub(super) fn invalid(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, problem)
}

impl Header {
    /// The header of a checkpoint of these tensors.
    pub(super) fn new(tensors: &BTreeMap<String, TensorType>) -> Result<Self> {
        // With the widest type first, every tensor is aligned.
        let mut sorted = Vec::from_iter(tensors);
        sorted.sort_by_key(|(_, tensor)| {
            std::cmp::Reverse(tensor.element.map_or(0, ElementType::size))
        });
        let (mut infos, mut end) = (Vec::new(), 0);
        for (name, tensor) in sorted {
            let dtype =
                DTYPES.iter().find(|it| Ok(it.1) == tensor.element && name != "__metadata__");
            let dtype = dtype
                .ok_or_else(|| invalid(format!("safetensors cannot hold {name:?}, of {tensor}")))?
                .0;
            let data_offsets = (end, end + tensor.bytes());
            infos.push((
                name.clone(),
                TensorInfo { dtype, shape: tensor.dims.clone(), data_offsets },
            ));
            end = data_offsets.1;
        }
        let version = HashMap::from([(VERSION_KEY.to_owned(), VERSION.to_owned())]);
        let metadata = Metadata::new(Some(version), infos).map_err(Error::other)?;
        let mut json = serde_json::to_vec(&metadata).map_err(Error::other)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        Ok(Self { bytes: [&(json.len() as u64).to_le_bytes()[..], &json].concat(), metadata })
    }

    /// Reads the header of `file`, and checks that the file is as long as that says.
    pub(super) fn read(file: &mut File) -> Result<Self> {
        let size = file.metadata().map_err(Error::other)?.len();
        let cut = |needed: u64| {
            invalid(format!("it is cut short: it has {size} bytes, and needs {needed}"))
        };
        let foreign =
            |why: &dyn std::fmt::Display| invalid(format!("it is not a safetensors file: {why}"));
        let mut bytes = Vec::new();
        file.take(9).read_to_end(&mut bytes).map_err(Error::other)?;
        let len = match bytes.split_first_chunk() {
            Some((&len, b"{")) if (1..=LARGEST).contains(&u64::from_le_bytes(len)) => {
                u64::from_le_bytes(len)
            }
            _ => return Err(foreign(&format_args!("its {size} bytes do not begin with a header"))),
        };
        if size < 8 + len {
            return Err(cut(8 + len));
        }
        file.take(len - 1).read_to_end(&mut bytes).map_err(Error::other)?;
        let metadata = serde_json::from_slice(&bytes[8..]).map_err(|error| foreign(&error))?;
        let header = Self { bytes, metadata };
        match header.file_len() {
            needed if size < needed => Err(cut(needed)),
            needed if size > needed => {
                Err(foreign(&format_args!("{} bytes follow its tensors", size - needed)))
            }
            _ => Ok(header),
        }
    }

    fn file_len(&self) -> u64 {
        (self.bytes.len() as u64).saturating_add(self.metadata.data_len() as u64)
    }

    /// The version of its format, if the file is a checkpoint.
    pub(super) fn version(&self) -> Option<&str> {
        self.metadata.metadata().as_ref()?.get(VERSION_KEY).map(|version| &**version)
    }

    /// The names of its tensors, in order.
    pub(super) fn names(&self) -> Vec<String> {
        let mut names = self.metadata.offset_keys();
        names.sort();
        names
    }

    /// The tensor called `name`, and where in the file it starts.
    pub(super) fn find(&self, name: &str) -> Option<(TensorType, u64)> {
        let TensorInfo { dtype, shape, data_offsets } = self.metadata.info(name)?;
        let element = DTYPES.iter().find(|it| it.0 == *dtype).map(|it| it.1).ok_or("unknown");
        Some((
            TensorType { element, dims: shape.clone() },
            (self.bytes.len() + data_offsets.0) as u64,
        ))
    }
}
