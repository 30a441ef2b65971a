//! Where a process's managed memory lives on a machine with AMD GPUs.
//!
//! Pages migrate on demand only with XNACK, which retries a GPU access after a page fault. The
//! kernel enables it for a whole process, and only if every GPU of gfx9 or later supports it,
//! including those that the process does not see (`kfd_process_xnack_mode`).
//!
//! A prefetch moves pages without XNACK. Both need shared virtual memory (SVM), which the runtime
//! uses only if every GPU supports it.

use crate::recorded::{AmdGpu, Environment, Topology, TopologyDetails};
use crate::text;

/// A Ryzen's GPU usually has a KFD node of its own, like a discrete card, so these are recognised
/// by their version.
const APU_VERSIONS: &[u64] = &[
    70000, 80001, 90002, 90009, 90012, 100103, 100303, 100305, 100306, 100307, 110003, 110500,
    110501, 110502, 110503, 110504, 110700, 110701,
];
/// The APU among the chips of version gfx942.
const MI300A: u64 = 0x74a0;

/// A gfx90a as an SR-IOV guest sees it. The kernel refuses it XNACK.
const VIRTUAL_GFX90A: u64 = 0x7410;
/// The chips of gfx9 that retry unless `amdgpu.noretry` says otherwise.
const RETRYING_VERSIONS: &[u64] = &[90002, 90004];

const GFX9: u64 = 90000;
const GFX10: u64 = 100000;
/// From here on, chips may have XNACK again, under rules that are not settled.
const GFX1250: u64 = 120500;

#[derive(Clone, Copy)]
pub struct Platform<'a> {
    /// The error says why it could not be read.
    pub topology: Result<&'a Topology, &'a String>,
    /// `None` in the recordings of earlier releases.
    pub details: Option<&'a TopologyDetails>,
    pub environment: Option<&'a Environment>,
    /// The process has `HSA_USE_SVM=0`.
    pub svm_disabled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// In host memory, which the GPU reaches over PCIe, unless it is prefetched.
    HostOnly,
    Migrates,
    /// In the memory that an APU's CPU and GPU share.
    Shared,
}

impl Platform<'_> {
    /// The placement and the reason for it. The error says why it cannot be determined.
    pub fn placement(self) -> Result<(Placement, String), String> {
        let topology = self
            .topology
            .map_err(|why| format!("the GPUs are unknown: {}", text::one_line(why)))?;
        let environment =
            self.environment.ok_or("the process ended before its HSA_XNACK could be read")?;
        let gpus = environment.visible_of(&topology.gpus);
        let placements = gpus.iter().map(|gpu| self.placement_on(gpu, topology, environment.xnack));
        let mut placements = placements.collect::<Result<Vec<_>, _>>()?;
        placements.dedup_by_key(|(placement, _)| *placement == Placement::HostOnly);
        match placements.len() {
            0 => Err("the process's lists of visible devices leave it no GPU".into()),
            1 => Ok(placements.remove(0)),
            _ => Err(format!(
                "the process sees GPUs that need a mirror and GPUs that do not ({}); name the one \
                 that it uses in HIP_VISIBLE_DEVICES, and trace it again",
                gpus.iter().map(name).collect::<Vec<_>>().join(", ")
            )),
        }
    }

    /// Whether a prefetch moves pages to the GPU without XNACK. The error says why not.
    pub fn check_prefetches(self) -> Result<(), String> {
        let (Ok(topology), Some(details), Some(environment)) =
            (self.topology, self.details, self.environment)
        else {
            return Err("too little is known of the GPUs".into());
        };
        if let Some(obstacle) = self.svm_obstacle(topology) {
            return Err(obstacle);
        }
        // Managed memory is mapped on every visible GPU, and only a hive shares its GPUs' memory.
        match environment.visible_of(&details.hives)[..] {
            [_] => Ok(()),
            [hive @ (1..), ref others @ ..] if others.iter().all(|other| *other == hive) => Ok(()),
            _ => Err("the process sees several GPUs that are not in one xGMI hive".into()),
        }
    }

    fn placement_on(
        self,
        gpu: &AmdGpu,
        all: &Topology,
        hsa_xnack: Option<bool>,
    ) -> Result<(Placement, String), String> {
        let chip = name(gpu);
        if gpu.shares_node || gpu.pci_id == MI300A || APU_VERSIONS.contains(&gpu.version) {
            return Ok((
                Placement::Shared,
                format!("{chip} is an APU: it shares the host's memory"),
            ));
        }
        let obstacle = match self.svm_obstacle(all) {
            _ if gpu.version == 0 || gpu.version >= GFX1250 => {
                return Err(format!("it is not known whether {chip} migrates managed pages"));
            }
            None => self.xnack_obstacle(gpu, all, hsa_xnack),
            obstacle => obstacle,
        };
        Ok(match obstacle {
            None => (Placement::Migrates, format!("XNACK is on, so pages migrate to the {chip}")),
            Some(obstacle) => (
                Placement::HostOnly,
                format!(
                    "{chip} is a discrete GPU and {obstacle}, so managed pages stay on the host, \
                     and kernels reach them over the link"
                ),
            ),
        })
    }

    /// What keeps the runtime from using SVM. Even a GPU that the process does not see does.
    fn svm_obstacle(self, all: &Topology) -> Option<String> {
        let lacking = all.gpus.iter().find(|gpu| !gpu.has_svm || (1..GFX9).contains(&gpu.version));
        match lacking {
            Some(gpu) => Some(format!("SVM is off (the kernel has none for the {})", name(gpu))),
            None => self.svm_disabled.then(|| "SVM is off (HSA_USE_SVM=0)".into()),
        }
    }

    /// With SVM: what keeps pages from migrating to a discrete GPU on demand.
    fn xnack_obstacle(
        self,
        gpu: &AmdGpu,
        all: &Topology,
        hsa_xnack: Option<bool>,
    ) -> Option<String> {
        let is_gfx9 = |gpu: &AmdGpu| (GFX9..GFX10).contains(&gpu.version);
        let has_defaults = self.details.is_some_and(|it| it.has_default_retries);
        let retries = |gpu: &AmdGpu| {
            all.retries || (has_defaults && RETRYING_VERSIONS.contains(&gpu.version))
        };
        // From gfx90a on, XNACK is set for each process. Earlier chips follow `amdgpu.noretry`.
        let can_choose = |gpu: &AmdGpu| matches!(gpu.version, 90010 | 90400..GFX10);
        let can_enable = |gpu: &AmdGpu| is_gfx9(gpu) && (retries(gpu) || can_choose(gpu));
        let voters = || all.gpus.iter().filter(|other| other.version >= GFX9);
        Some(match (voters().find(|other| !can_enable(other)), hsa_xnack) {
            _ if !is_gfx9(gpu) => "has no XNACK".into(),
            _ if voters().any(|other| other.pci_id == VIRTUAL_GFX90A) => {
                "the kernel refuses XNACK in an SR-IOV guest".into()
            }
            (Some(other), _) if !is_gfx9(other) => {
                format!("the {} beside it bars XNACK", name(other))
            }
            (Some(_), _) => "XNACK is off (it needs amdgpu.noretry=0)".into(),
            (None, Some(false)) => "XNACK is off (HSA_XNACK=0)".into(),
            (None, None) if !voters().all(retries) => "XNACK is off (HSA_XNACK is not 1)".into(),
            (None, _) => return None,
        })
    }
}

fn name(&AmdGpu { version, .. }: &AmdGpu) -> String {
    match version {
        0 => "a GPU of unstated version".into(),
        _ => format!("gfx{}{:x}{:x}", version / 10000, version / 100 % 100, version % 100),
    }
}

#[cfg(test)]
mod tests {
    use super::Placement::{HostOnly, Migrates, Shared};
    use super::*;

    fn card(version: u64) -> AmdGpu {
        AmdGpu { version, pci_id: 0, shares_node: false, has_svm: true }
    }

    fn on<T>(topology: Topology, hives: &[u64], variables: &str, ask: impl Fn(Platform) -> T) -> T {
        let details =
            TopologyDetails { hives: hives.into(), has_default_retries: !topology.retries };
        let environment = Environment::of_block(variables.replace(' ', "\0").as_bytes());
        ask(Platform {
            topology: Ok(&topology),
            details: Some(&details),
            environment: Some(&environment),
            svm_disabled: variables.contains("HSA_USE_SVM=0"),
        })
    }

    fn placement(gpus: &[AmdGpu], retries: bool, variables: &str) -> (Option<Placement>, String) {
        match on(Topology { gpus: gpus.to_vec(), retries }, &[], variables, |it| it.placement()) {
            Ok((placement, why)) => (Some(placement), why),
            Err(why) => (None, why),
        }
    }

    #[test]
    fn pages_migrate_only_where_chip_driver_and_process_all_agree() {
        let without_svm = AmdGpu { has_svm: false, ..card(90010) };
        for (gpus, retries, variables, expected, phrase) in [
            (&[card(90010)][..], false, "", HostOnly, "HSA_XNACK is not 1"),
            (&[card(90010)], false, "HSA_XNACK=1", Migrates, "gfx90a"),
            (
                &[card(90402), card(80003)],
                false,
                "HSA_XNACK=1 HIP_VISIBLE_DEVICES=0",
                HostOnly,
                "none for the gfx803",
            ),
            (
                &[card(90402), without_svm],
                false,
                "HSA_XNACK=1 HIP_VISIBLE_DEVICES=0",
                HostOnly,
                "SVM",
            ),
            (&[card(90402)], false, "HSA_XNACK=1 HSA_USE_SVM=0", HostOnly, "HSA_USE_SVM=0"),
            (
                &[AmdGpu { pci_id: VIRTUAL_GFX90A, ..card(90010) }],
                true,
                "HSA_XNACK=1",
                HostOnly,
                "SR-IOV",
            ),
            (&[card(90004)], false, "", Migrates, "gfx904"),
            (&[card(90004), card(90010)], false, "", HostOnly, "HSA_XNACK is not 1"),
            (&[card(90004), card(90010)], false, "HSA_XNACK=1", Migrates, "XNACK is on"),
            (&[card(90006)], false, "HSA_XNACK=1", HostOnly, "amdgpu.noretry=0"),
            (&[card(90006)], true, "", Migrates, "gfx906"),
            (&[card(90006)], true, "HSA_XNACK=0", HostOnly, "HSA_XNACK=0"),
            (&[card(100300)], true, "HSA_XNACK=1", HostOnly, "has no XNACK"),
            (&[card(80003)], true, "HSA_XNACK=1", HostOnly, "SVM is off"),
            (&[without_svm], false, "HSA_XNACK=1", HostOnly, "none for the gfx90a"),
            (
                &[card(90010), card(110000)],
                false,
                "HSA_XNACK=1 ROCR_VISIBLE_DEVICES=0",
                HostOnly,
                "gfx1100",
            ),
        ] {
            let (placement, why) = placement(gpus, retries, variables);
            assert!(placement == Some(expected) && why.contains(phrase), "{variables}: {why}");
        }
    }

    #[test]
    fn an_apu_is_known_by_its_node_its_version_or_its_id() {
        let (on_cpu_node, mi300a) =
            (AmdGpu { shares_node: true, ..card(90010) }, AmdGpu { pci_id: MI300A, ..card(90402) });
        for gpu in [on_cpu_node, card(110501), card(110504), card(110700), card(110701), mi300a] {
            assert_eq!(placement(&[gpu], false, "").0, Some(Shared), "{gpu:?}");
        }
    }

    #[test]
    fn a_mixed_machine_is_assessed_by_the_gpus_that_the_process_sees() {
        for (variables, expected) in [
            ("", None),
            ("ROCR_VISIBLE_DEVICES=GPU-1f", None),
            ("HIP_VISIBLE_DEVICES=0,7,1", Some(HostOnly)),
            ("HIP_VISIBLE_DEVICES=1", Some(Shared)),
            ("ROCR_VISIBLE_DEVICES=1,0 HIP_VISIBLE_DEVICES=1", Some(HostOnly)),
            ("ROCR_VISIBLE_DEVICES=1 HIP_VISIBLE_DEVICES=1", None),
        ] {
            let (placement, why) = placement(&[card(110000), card(100306)], false, variables);
            assert_eq!(placement, expected, "{variables}: {why}");
        }
    }

    #[test]
    fn a_prefetch_needs_svm_and_every_visible_gpu_in_one_hive() {
        for (version, hives, variables, obstacle) in [
            (110000, &[0][..], "", None),
            (90010, &[7, 7], "", None),
            (90010, &[0, 0], "", Some("xGMI")),
            (90010, &[7, 7, 8], "", Some("xGMI")),
            (90010, &[7, 7, 8], "HIP_VISIBLE_DEVICES=1,0", None),
            (90010, &[0, 0], "ROCR_VISIBLE_DEVICES=1", None),
            (90010, &[0], "HSA_USE_SVM=0", Some("HSA_USE_SVM=0")),
            (80003, &[0], "", Some("gfx803")),
        ] {
            let topology = Topology { gpus: vec![card(version); hives.len()], retries: false };
            let why = on(topology, hives, variables, |it| it.check_prefetches()).err();
            assert_eq!(why.is_some(), obstacle.is_some(), "{hives:?} {variables}: {why:?}");
            assert!(why.unwrap_or_default().contains(obstacle.unwrap_or_default()));
        }
    }

    #[test]
    fn an_unknown_chip_has_no_placement() {
        for version in [0, GFX1250] {
            assert_eq!(placement(&[card(version)], false, "").0, None);
        }
    }
}
