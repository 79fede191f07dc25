//! Files that ruccl 0.1.0 wrote keep their meaning, also where a runtime cannot run them.

use ruccl_plan::formats::{Format, Runtime, WriteOptions};
use ruccl_plan::{Collective, Spec};

use crate::runtimes::objection;
use crate::{oracle, plan_of, read};

const GATHER: &str = include_str!("samples/release/gather.xml");
const GATHER_RCCL: &str = include_str!("samples/release/gather_rccl.xml");
const SCATTER_RCCL: &str = include_str!("samples/release/scatter_rccl.xml");
const REDUCE_SCATTER_MSCCL: &str = include_str!("samples/release/reduce_scatter_msccl.xml");

#[test]
fn they_open_as_the_plans_that_they_were_written_from() {
    let mut scatter = Spec::new("direct scatter 1x2", Collective::Scatter { root: 1 }, 2);
    (scatter.in_place, scatter.instances) = (true, 2);
    for (xml, spec) in [
        (GATHER, Spec::new("direct gather 1x2", Collective::Gather { root: 1 }, 2)),
        (GATHER_RCCL, Spec::new("direct gather 1x3", Collective::Gather { root: 1 }, 3)),
        (SCATTER_RCCL, scatter),
        (REDUCE_SCATTER_MSCCL, Spec::new("ring reduce-scatter 1x3", Collective::ReduceScatter, 3)),
    ] {
        let plan = plan_of(xml);
        assert_eq!((plan.spec(), plan.schedule().chunks_per_share), (&spec, spec.instances));
        oracle::check_xml(xml, &plan);
    }
}

#[test]
fn what_their_runtime_would_get_wrong_is_said_and_converting_mends_it() {
    for (xml, runtime, words) in [
        (GATHER_RCCL, Runtime::Rccl, "would move 1/3 of the data"),
        (SCATTER_RCCL, Runtime::Rccl, "would move 1/2 of the data"),
        (REDUCE_SCATTER_MSCCL, Runtime::Msccl, "cannot allocate the scratch"),
    ] {
        assert!(objection(xml, runtime).unwrap().contains(words));
        let options = WriteOptions::default().with_runtime(runtime);
        let mended = read(xml).unwrap().convert(Format::MscclXml, &options).unwrap().text;
        assert_eq!(objection(&mended, runtime), None);
        assert_eq!(plan_of(mended), plan_of(xml));
    }
    assert!(read(GATHER_RCCL).unwrap().warnings[0].ends_with("would move 1/3 of the data"));
}
