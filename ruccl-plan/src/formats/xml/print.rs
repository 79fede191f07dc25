//! From an [`Algo`] to text, in the plain style that the runtimes' own parsers need.

use std::fmt::{self, Display, Formatter, Write};

use super::model::{Algo, Step, ThreadBlock, letter};

impl Display for Algo {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("<algo")?;
        attribute(f, "name", self.name.as_deref().map(Escaped))?;
        attribute(f, "proto", self.protocol)?;
        attribute(f, "nchannels", self.channels)?;
        attribute(f, "nchunksperloop", self.chunks_per_loop)?;
        attribute(f, "ngpus", self.ranks)?;
        attribute(f, "coll", self.coll.as_deref().map(Escaped))?;
        attribute(f, "inplace", self.in_place.map(u8::from))?;
        attribute(f, "outofplace", self.out_of_place.map(u8::from))?;
        attribute(f, "minBytes", self.min_bytes)?;
        attribute(f, "maxBytes", self.max_bytes)?;
        attribute(f, "nthreads", self.threads)?;
        attribute(f, "ruccl_collective", self.extras.collective)?;
        attribute(f, "ruccl_root", self.extras.root)?;
        attribute(f, "ruccl_ranks_per_node", self.extras.ranks_per_node)?;
        attribute(f, "ruccl_instances", self.extras.instances)?;
        attribute(f, "ruccl_max_bytes", self.extras.max_bytes)?;
        f.write_str(">\n")?;
        for (rank, gpu) in self.gpus.iter().enumerate() {
            writeln!(
                f,
                r#"  <gpu id="{rank}" i_chunks="{}" o_chunks="{}" s_chunks="{}">"#,
                gpu.input_chunks, gpu.output_chunks, gpu.scratch_chunks,
            )?;
            gpu.blocks.iter().enumerate().try_for_each(|(id, it)| block(f, id, it))?;
            f.write_str("  </gpu>\n")?;
        }
        f.write_str("</algo>\n")
    }
}

fn attribute(f: &mut Formatter<'_>, name: &str, value: Option<impl Display>) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(f, r#" {name}="{value}""#))
}

fn id_or_none(id: Option<usize>) -> i64 {
    id.map_or(-1, |id| id as i64)
}

fn block(f: &mut Formatter<'_>, id: usize, block: &ThreadBlock) -> fmt::Result {
    let (send, recv) = (id_or_none(block.send), id_or_none(block.recv));
    writeln!(f, r#"    <tb id="{id}" send="{send}" recv="{recv}" chan="{}">"#, block.channel)?;
    block.steps.iter().enumerate().try_for_each(|(number, it)| step(f, number, it))?;
    f.write_str("    </tb>\n")
}

fn step(f: &mut Formatter<'_>, number: usize, step: &Step) -> fmt::Result {
    write!(f, r#"      <step s="{number}" type="{}""#, step.kind.name())?;
    for (side, slot) in [("src", step.source), ("dst", step.destination)] {
        write!(f, r#" {side}buf="{}" {side}off="{}""#, letter(slot.area), slot.offset)?;
    }
    let (block, after) = step.dependency.unzip();
    writeln!(
        f,
        r#" cnt="{}" depid="{}" deps="{}" hasdep="{}"/>"#,
        step.count,
        id_or_none(block),
        id_or_none(after),
        u8::from(step.announces),
    )
}

/// Free text, safe inside double quotes. The runtimes keep an entity as its letters.
pub(super) struct Escaped<'a>(pub(super) &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '"' | '&' | '<' | '>' | '\t' | '\n' | '\r' => write!(f, "&#{};", u32::from(character)),
            // XML has no way to write these.
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => f.write_char(char::REPLACEMENT_CHARACTER),
            _ => f.write_char(character),
        })
    }
}
