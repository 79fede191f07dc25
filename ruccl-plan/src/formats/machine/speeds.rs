//! The speeds that NCCL and RCCL plan with, in GB/s each way. They are below the nominal rates,
//! since they allow for the protocols' overhead.

/// One NVLink of a GPU of this compute capability, such as 90 for 9.0.
pub(in crate::formats) fn nvlink(capability: u32) -> f64 {
    match capability {
        107 => 31.2,
        100.. => 40.1,
        90.. => 20.6,
        86 => 12.0,
        60..70 => 18.0,
        _ => 20.0,
    }
}

/// One xGMI link of a GPU of this architecture. Older files call gfx90a `910`, and gfx942 `942`.
pub(in crate::formats) fn xgmi(architecture: &str) -> f64 {
    match architecture.trim_start_matches("gfx") {
        name if name == "910" || name.starts_with("90a") => 36.0,
        name if name.starts_with("94") || name.starts_with("95") => 48.0,
        name if name.starts_with("1250") => 64.0,
        _ => 24.0,
    }
}

/// One PCI lane at this many gigatransfers a second, if that is a rate of PCI Express.
pub(in crate::formats) fn pci_lane(rate: f64) -> Option<f64> {
    let lanes = [(2.5, 0.1875), (5.0, 0.375), (8.0, 0.75), (16.0, 1.5), (32.0, 3.0), (64.0, 6.0)];
    lanes.into_iter().find(|lane| lane.0 == rate).map(|lane| lane.1)
}

/// Between two sockets, if NCCL knows the processor.
pub(in crate::formats) fn sockets(
    arch: &str,
    vendor: &str,
    family: u32,
    model: u32,
) -> Option<f64> {
    Some(match (arch, vendor, family, model) {
        ("ppc64", ..) => 32.0,
        ("arm64", ..) => 6.0,
        // Zen 5, and Zen 3 or 4. Older files encode AMD's family in the second way.
        (_, "AuthenticAMD", 0x1a | 0xbf, _) => 32.0,
        (_, "AuthenticAMD", 0x19 | 0xaf, _) => 24.0,
        (_, "AuthenticAMD", ..) => 16.0,
        (_, "GenuineIntel", 6, 0xad..=0xaf | 0xcf..) => 40.0,
        (_, "GenuineIntel", 6, 0x8f..) => 22.0,
        (_, "GenuineIntel", 6, 0x55..) => 10.0,
        (_, "CentaurHauls" | "Shanghai", 7, 0x5b) => 9.0,
        (_, "GenuineIntel" | "CentaurHauls" | "Shanghai", ..) => 6.0,
        _ => return None,
    })
}

/// Between two sockets of an unknown processor: that of AMD's Zen 2, in the middle of the range.
pub(in crate::formats) const UNKNOWN_SOCKETS: f64 = 16.0;
