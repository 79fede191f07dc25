//! The XML in which NCCL and RCCL describe a machine: `system` > `cpu` > `pci` > `gpu` or `nic`.

use std::collections::BTreeMap;

use super::element::{Document, Element};
use crate::formats::machine::{Card, Device, Gpu, MAX_DEVICES, MAX_GPUS, Machine, speeds, within};
use crate::formats::{FormatError, Result};

const HOW_TO_DUMP: &str = "to get a full file, run any NCCL or RCCL program on all GPUs with NCCL_TOPO_DUMP_FILE=topo.xml";

/// The PCI classes of GPUs start with these. AMD's MI300 is a "processing accelerator".
const GPU_CLASSES: [&str; 2] = ["0x03", "0x1200"];
const CARD_CLASS: &str = "0x02";
/// The class of an NVLink's far end, where that is a POWER processor.
const CPU_CLASS: &str = "0x068001";

/// The most places in a paste at which a dump is looked for. Each may cost a pass over the text.
const MAX_MENTIONS: usize = 16;

/// The name of the root element, if the text has one.
pub(in crate::formats) fn root_name(text: &str) -> Option<&str> {
    Document::new(text).root().ok().map(|root| root.name)
}

/// Where a dump starts, if `text` is one or has one pasted into it.
pub(in crate::formats) fn find(text: &str) -> Option<usize> {
    if root_name(text) == Some("system") {
        return Some(0);
    }
    // A sentence may mention `<system>`, but does not go on with a `<cpu>`.
    let starts_dump = |&offset: &usize| {
        let mut document = Document::starting_at(text, offset);
        let first = document.root().and_then(|root| document.child(&root));
        first.is_ok_and(|child| child.is_some_and(|child| child.name == "cpu"))
    };
    text.match_indices("<system").map(|found| found.0).take(MAX_MENTIONS).find(starts_dump)
}

/// Text after a dump is passed over, unless it describes more hardware.
fn check_rest(text: &str, document: &mut Document) -> Result<()> {
    let end = document.offset();
    let rest = &text[end..];
    let (offset, problem) = match (document.finish(), find(rest), rest.find("<cpu ")) {
        (Ok(()), ..) | (_, None, None) => return Ok(()),
        (_, Some(offset), _) => {
            (offset, "a second dump starts here; keep one, and join copies of it with --nodes")
        }
        (_, None, Some(offset)) => (offset, "this <cpu> is outside the <system> element"),
    };
    Err(FormatError::malformed(problem).at(text, text.len() - rest[offset..].trim_start().len()))
}

pub(in crate::formats) fn read(text: &str) -> Result<(Machine, Vec<String>)> {
    let mut document = Document::starting_at(text, find(text).unwrap_or(0));
    let root = document.root()?;
    let mut reader = Reader {
        document,
        machine: Machine::new(),
        hosts: Vec::new(),
        gpus: Vec::new(),
        cards: BTreeMap::new(),
    };
    while let Some(element) = reader.document.child(&root)? {
        if element.name == "cpu" {
            reader.cpu(&element)?;
        }
    }
    check_rest(text, &mut reader.document)?;
    reader.finish()
}

struct Reader<'a> {
    document: Document<'a>,
    machine: Machine,
    /// The `host_hash` of each host.
    hosts: Vec<String>,
    gpus: Vec<ListedGpu>,
    /// By the device that they are plugged into, and their own bus id less its function.
    cards: BTreeMap<(usize, String), ListedCard>,
}

/// A GPU, before the ranks of all are known.
#[derive(Default)]
struct ListedGpu {
    device: usize,
    bus_id: String,
    /// Whether it has a `gpu` element, and not just a GPU's PCI class.
    is_described: bool,
    rank: Option<usize>,
    /// The speed of its links, by the bus id of the GPU that they lead to.
    peers: BTreeMap<String, f64>,
    switch_speed: Option<f64>,
}

struct ListedCard {
    bus_id: String,
    pci_speed: f64,
    /// The names and speeds of its `net` elements.
    ports: Vec<(String, f64)>,
}

impl Reader<'_> {
    fn cpu(&mut self, cpu: &Element) -> Result<()> {
        let text = |name| cpu.text(name).unwrap_or_default().trim();
        let [family, model] = ["familyid", "modelid"].map(|name| text(name).parse().unwrap_or(0));
        let known = speeds::sockets(text("arch"), text("vendor"), family, model);
        let speed = known.unwrap_or(speeds::UNKNOWN_SOCKETS);
        self.machine.assume(match known {
            Some(_) => {
                format!("Sockets exchange {speed} GB/s, as NCCL reckons for this processor.")
            }
            None => format!("Sockets exchange {speed} GB/s: a guess, for an unknown processor."),
        });
        let host = self.hosts.iter().position(|it| it == text("host_hash")).unwrap_or_else(|| {
            self.hosts.push(text("host_hash").to_owned());
            self.hosts.len() - 1
        });
        let name = format!("socket {}", cpu.required("numaid", Element::number::<i64>)?);
        let socket = self.machine.add_device(Device { name, parent: None, speed, host })?;
        while let Some(element) = self.document.child(cpu)? {
            match element.name {
                "pci" => self.pci(&element, socket)?,
                // A virtual card, which no PCI link limits.
                "nic" => self.nic(&element, socket, "", f64::INFINITY)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// The document limits the nesting, and so the depth of this recursion.
    fn pci(&mut self, pci: &Element, parent: usize) -> Result<()> {
        let bus_id = pci.required("busid", bus_id)?;
        let (speed, host) = (self.pci_speed(pci)?, self.machine.devices[parent].host);
        let name = format!("PCI switch {bus_id}");
        let device = self.machine.add_device(Device { name, parent: Some(parent), speed, host })?;
        let class = pci.text("class").unwrap_or_default().trim();
        let mut gpu = has_gpu_class(class).then(ListedGpu::default);
        if class.starts_with(CARD_CLASS) {
            self.card(parent, &bus_id, speed)?;
        }
        while let Some(element) = self.document.child(pci)? {
            match element.name {
                "pci" => self.pci(&element, device)?,
                "nic" => self.nic(&element, parent, &bus_id, speed)?,
                "gpu" if gpu.as_ref().is_some_and(|gpu| gpu.is_described) => {
                    let problem = format!("GPU {bus_id} is split among several ranks");
                    return Err(element.locate(FormatError::unsupported(problem)));
                }
                "gpu" => gpu = Some(self.gpu(&element, device)?),
                _ => {}
            }
        }
        if let Some(gpu) = gpu {
            self.machine.devices[device].name = format!("GPU {bus_id}");
            self.gpus.push(ListedGpu { device, bus_id, ..gpu });
        }
        Ok(())
    }

    fn pci_speed(&mut self, pci: &Element) -> Result<f64> {
        // Virtual machines often leave these empty, or write "Unknown" and 0.
        let text = |name| pci.text(name).unwrap_or_default().trim();
        let rate = text("link_speed").split(['G', ' ']).next().and_then(|rate| rate.parse().ok());
        let lanes = match text("link_width") {
            "" => None,
            _ => pci.number::<u16>("link_width")?.filter(|&lanes| lanes > 0),
        };
        let rate = rate.filter(|&rate| speeds::pci_lane(rate).is_some());
        if rate.is_none() || lanes.is_none() {
            let assumption =
                "A PCI link that does not say has 16 lanes of 8 GT/s, as NCCL reckons.";
            self.machine.assume(assumption.to_owned());
        }
        let (rate, lanes) = (rate.unwrap_or(8.0), lanes.unwrap_or(16));
        let speed = speeds::pci_lane(rate).unwrap_or_default() * f64::from(lanes);
        self.machine.assume(format!(
            "A PCI link of {lanes} lanes at {rate} GT/s carries {speed} GB/s, as NCCL reckons."
        ));
        Ok(speed)
    }

    fn gpu(&mut self, element: &Element, device: usize) -> Result<ListedGpu> {
        let rank = element.id_or_none("rank")?.flatten();
        let mut gpu = ListedGpu { is_described: true, rank, ..ListedGpu::default() };
        let mut cpu_speed = 0.0;
        while let Some(link) = self.document.child(element)? {
            let Some(each) = self.link_speed(element, &link)? else { continue };
            let speed = each * f64::from(link.required("count", Element::number::<u16>)?);
            let class = link.text("tclass").map(str::trim);
            match class {
                _ if speed == 0.0 => {}
                _ if link.name == "c2c" || class == Some(CPU_CLASS) => cpu_speed += speed,
                Some(class) if has_gpu_class(class) => {
                    within("GPUs linked to one", gpu.peers.len() + 1, MAX_DEVICES)?;
                    *gpu.peers.entry(link.required("target", bus_id)?).or_default() += speed;
                }
                Some(_) => *gpu.switch_speed.get_or_insert(0.0) += speed,
                None => return Err(link.malformed("lacks the attribute tclass")),
            }
        }
        // Such links take the place of its PCI link.
        if cpu_speed > 0.0 {
            let socket = self.machine.socket(device);
            let device = &mut self.machine.devices[device];
            (device.parent, device.speed) = (Some(socket), cpu_speed);
        }
        Ok(gpu)
    }

    /// The speed of each of the links that a child of `gpu` counts, if it is a link.
    fn link_speed(&mut self, gpu: &Element, link: &Element) -> Result<Option<f64>> {
        let (speed, assumption) = match link.name {
            "nvlink" => {
                let capability = gpu.required("sm", Element::number)?;
                let speed = speeds::nvlink(capability);
                (
                    speed,
                    format!("An NVLink carries {speed} GB/s, as NCCL reckons for sm {capability}."),
                )
            }
            "xgmi" => {
                self.machine.fabric = "xGMI";
                let architecture = gpu.text("gcn").unwrap_or_default().trim();
                let speed = speeds::xgmi(architecture);
                (
                    speed,
                    format!(
                        "An xGMI link carries {speed} GB/s, as RCCL reckons for gcn {architecture:?}."
                    ),
                )
            }
            "c2c" => {
                return Ok(Some(f64::from(link.required("bw", Element::number::<u32>)?) / 1e3));
            }
            _ => return Ok(None),
        };
        self.machine.assume(assumption);
        Ok(Some(speed))
    }

    /// The ports of one card are PCI functions of one device, and share its link.
    fn card(&mut self, parent: usize, bus_id: &str, pci_speed: f64) -> Result<&mut ListedCard> {
        let slot = bus_id.split('.').next().unwrap_or_default().to_owned();
        within("network cards", self.cards.len() + 1, MAX_DEVICES)?;
        let card = || ListedCard { bus_id: bus_id.to_owned(), pci_speed, ports: Vec::new() };
        Ok(self.cards.entry((parent, slot)).or_insert_with(card))
    }

    fn nic(&mut self, nic: &Element, parent: usize, bus_id: &str, pci_speed: f64) -> Result<()> {
        while let Some(net) = self.document.child(nic)? {
            // The same port is listed again, with net="0", for each other way to drive it.
            if net.name != "net" || net.text("net") == Some("0") {
                continue;
            }
            let megabits =
                net.number::<i32>("speed")?.filter(|&speed| speed > 0).unwrap_or_else(|| {
                    let assumption = "A network port with no speed has 10 Gb/s, as NCCL reckons.";
                    self.machine.assume(assumption.to_owned());
                    10_000
                });
            let name = net.text("name").unwrap_or(bus_id).to_owned();
            let ports = &mut self.card(parent, bus_id, pci_speed)?.ports;
            within("ports on a card", ports.len() + 1, MAX_GPUS)?;
            ports.push((name, f64::from(megabits) / 8e3));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<(Machine, Vec<String>)> {
        let warnings = self.choose_gpus()?;
        let Self { mut machine, gpus, mut cards, .. } = self;
        let address =
            |gpu: &ListedGpu, bus_id: &str| (machine.devices[gpu.device].host, bus_id.to_owned());
        let mut ranks = BTreeMap::new();
        for (rank, gpu) in gpus.iter().enumerate() {
            if ranks.insert(address(gpu, &gpu.bus_id), rank).is_some() {
                return Err(FormatError::malformed(format!("GPU {} is listed twice", gpu.bus_id)));
            }
        }
        let connect = |(rank, gpu): (usize, &ListedGpu)| {
            // A link may lead to a GPU that the program did not use.
            let peers = gpu.peers.iter().filter_map(|(bus_id, &speed)| {
                Some((*ranks.get(&address(gpu, bus_id)).filter(|&&peer| peer != rank)?, speed))
            });
            Gpu { device: gpu.device, peers: peers.collect(), switch_speed: gpu.switch_speed }
        };
        machine.gpus = gpus.iter().enumerate().map(connect).collect();

        if cards.values().any(|card| !card.ports.is_empty()) {
            cards.retain(|_, card| !card.ports.is_empty());
        } else if !cards.is_empty() {
            machine.assume("A network card is as fast as its PCI link: a guess.".to_owned());
        }
        for ((parent, _), ListedCard { bus_id, pci_speed, ports }) in cards {
            let (names, speeds): (Vec<_>, Vec<f64>) = ports.into_iter().unzip();
            machine.cards.push(match names.is_empty() {
                true => Card { name: format!("card {bus_id}"), parent, speed: pci_speed },
                false => Card {
                    name: names.join(" + "),
                    parent,
                    speed: pci_speed.min(speeds.iter().sum()),
                },
            });
        }
        Ok((machine, warnings))
    }

    /// Keeps the GPUs that have ranks, in their order. A file written by hand, to tell NCCL the PCI
    /// tree of a virtual machine, has none; there all GPUs count. Returns the warnings.
    fn choose_gpus(&mut self) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        if self.gpus.iter().any(|gpu| gpu.rank.is_some()) {
            self.gpus.retain(|gpu| gpu.rank.is_some());
            self.gpus.sort_by_key(|gpu| gpu.rank);
            if let Some([a, b]) = self.gpus.windows(2).find(|pair| pair[0].rank == pair[1].rank) {
                let (rank, a, b) = (a.rank.unwrap_or_default(), &a.bus_id, &b.bus_id);
                return Err(FormatError::malformed(format!(
                    "GPUs {a} and {b} both have rank {rank}"
                )));
            }
        } else if self.gpus.iter().any(|gpu| gpu.is_described) {
            self.gpus.retain(|gpu| gpu.is_described);
        } else if self.gpus.is_empty() {
            return Err(FormatError::unsupported(format!(
                "this topology has no GPU; {HOW_TO_DUMP}"
            )));
        } else {
            warnings.push(format!(
                "it is a PCI tree with no <gpu> elements, so any NVLink or xGMI is missing; {HOW_TO_DUMP}"
            ));
        }
        within("GPUs in one machine", self.gpus.len(), MAX_GPUS)?;
        Ok(warnings)
    }
}

fn has_gpu_class(class: &str) -> bool {
    GPU_CLASSES.iter().any(|start| class.starts_with(start))
}

/// A bus id in lower case, with a domain of four digits where NVIDIA's tools write eight.
fn bus_id(element: &Element, name: &str) -> Result<Option<String>> {
    element.parsed(name, "a PCI bus id such as 0000:3b:00.0", |text| {
        let (domain, rest) = text.split_once(':')?;
        let domain = u32::from_str_radix(domain, 16).ok()?;
        let is_valid =
            rest.len() <= 16 && rest.chars().all(|c| c.is_ascii_hexdigit() || ":.".contains(c));
        is_valid.then(|| format!("{domain:04x}:{}", rest.to_ascii_lowercase()))
    })
}
